"""The errors for a state that does not fit its stream. Each names a way out that is safe."""

from ..._common.seekable import BegunChunk
from ..dealing.layout import Layout
from ..errors import StateError
from .state import Files, Seek, State

_DIFFERS = "the stream differs from the saved one"


def check_before_run(state: State, total: int | None, files: Files | None) -> None:
    """Compare what is known of a stream before it runs."""
    if None not in (state.total, total) and state.total != total:
        difference = f"it has {total:,} rows, and the saved one had {state.total:,}"
    elif state.files and files and state.files.number != files.number:
        difference = f"it has {files.number:,} files, and the saved one had {state.files.number:,}"
    elif state.files and files and state.files != files:
        difference = f"its {files.number:,} files have another order, or other content"
    else:
        return
    way_out = (
        "Use the saved files in their order. check_stream=False would repeat and skip rows of this "
        "epoch, unless every row before the saved position is still in its place"
        if state.position.frontier
        else "If that is intended, pass check_stream=False: the state lies between two epochs"
    )
    raise StateError(f"{_DIFFERS}: {difference}. {way_out}")


def other_rows(
    state: State, fingerprint: str, stage: str | None, blocks: tuple[int, ...]
) -> StateError:
    """The error for another fingerprint. `stage` orders rows by the readers' `blocks`."""
    found = (
        f"{_DIFFERS}: its first {state.position.frontier:,} rows have the fingerprint "
        f"{fingerprint}, and the saved fingerprint is {state.fingerprint}."
    )
    skip = f"Or skip the rest of the epoch: call set_epoch({state.epoch + 1}) after loading"
    if stage and (blocks != state.blocks or not blocks):
        cause = (
            f"The order that Ray's {stage} gives depends on its seed, and on the number of blocks, "
            "which readers choose from the cluster's CPUs"
        )
        if not state.blocks:
            return StateError(
                f"{found} {cause}. Use the saved job's seed and number of CPUs, or pass its number "
                f"of blocks to the reader as override_num_blocks. {skip}"
            )
        saved, now = (" and ".join(map(str, counts)) for counts in (state.blocks, blocks))
        return StateError(
            f"{found} {cause}: the saved job had {saved} blocks, and this one has {now}. Pass "
            f"override_num_blocks={saved} to the reader. {skip}"
        )
    return StateError(
        f"{found} Use the same files, seeds and packing options, and give a chat template that "
        f"writes the date the saved job's date as today=. {skip}. Only if the rows keep their "
        "order and just their content changes, as with random augmentation, pass "
        "check_stream=False to load_state_dict()"
    )


def other_witness(state: State, row: int) -> StateError:
    return StateError(
        f"{_DIFFERS}: its row {row:,} is not the one that was there, so rows near the saved place "
        "were added or removed, and the resume would repeat or skip as many. Use the saved job's "
        f"files and filters. Or skip the rest of the epoch: call set_epoch({state.epoch + 1}) "
        f"after loading. If its first {state.position.frontier:,} rows are still in their places, "
        "pass check_stream=False to load_state_dict()"
    )


def other_chunks(seek: Seek, found: list[BegunChunk], advice: str) -> StateError | None:
    """The error if the chunks that the state has begun have come out as other ones."""
    saved = seek.chunks
    then, now = ({chunk.number: chunk.rows for chunk in each} for each in (saved, found))
    is_counted = bool(saved) and None not in then.values()
    if is_counted and then != now:
        number = min(n for n in then | now if then.get(n) != now.get(n))
        cause = (
            f"chunk {number} has {now.get(number) or 0:,} rows, and had "
            f"{then.get(number) or 0:,}, so the saved place in it would point at other rows"
        )
    elif seek.summary and not (found and found[0].first_block == seek.summary):
        cause = "the chunk at which it resumes came out with other rows"
    else:
        return None
    return StateError(
        f"{_DIFFERS}: {cause}. {advice}. To go on after the chunks that were begun, pass "
        "remix=True to load_state_dict()"
    )


def other_length(saved: Layout, layout: Layout) -> list[str]:
    """A warning if `rows_per_split` gives an epoch another length at this number of shards."""
    then, now = saved.fixed_rows, layout.fixed_rows
    if not (then and now and layout.rows_per_split and saved.shards != layout.shards):
        return []
    if abs(then - now) < max(each.step_rows for each in (saved, layout)):
        return []
    return [
        f"an epoch had {then:,} rows in the saved job, for {saved}, and now has {now:,}, for "
        f"{layout}; pass epoch_rows={then}, which is the same at every world size"
    ]
