from .corpus.description import CorpusDescription as CorpusDescription
from .corpus.description import SourceDescription as SourceDescription
from .corpus.source import Source as Source
from .corpus.stage import describe_corpus as describe_corpus
from .corpus.stage import read_corpus as read_corpus
from .packing.arrow.packer import Packer as Packer
from .packing.estimation import estimate as estimate
from .packing.planning.fixed_step import plan_step as plan_step
from .packing.planning.plan import PackPlan as PackPlan
from .packing.planning.plan import plan_packs as plan_packs
from .packing.planning.steps import Estimate as Estimate
from .packing.stage import pack as pack
from .replay import source_rows as source_rows
from .split.consumer.iterator import SplitIterator as SplitIterator
from .split.consumer.start import streaming_split as streaming_split
from .split.errors import SplitError as SplitError
from .split.errors import StateError as StateError
from .split.messages import EpochSummary as EpochSummary
from .split.progress import Progress as Progress
from .split.progress import SplitProgress as SplitProgress
from .train import EqualSplitConfig as EqualSplitConfig

__version__: str
