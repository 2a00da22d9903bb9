from .stage import tokenize as tokenize
from .tokenizer import ExampleTokenizer as ExampleTokenizer
