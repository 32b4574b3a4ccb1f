"""Grammar engines behind one interface."""

import json
import subprocess
import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from tokenizers import Tokenizer

from grammars.schemas import Schema

LONGEST_WALK = 300
CLOSERS = '"]},'


@dataclass
class Trial:
    passed: list[bool] = field(default_factory=list)  # for each text
    finished: list[str] = field(default_factory=list)  # the random walks that came to an end
    mask_seconds: list[float] = field(default_factory=list)  # along the texts


class Engine(Protocol):
    def trial(self, schema: Schema, texts: list[str], walks: int) -> Trial | None:
        """None if the schema is refused. Half of a walk's steps close something, if they can."""


class Lockstep:
    """Through tests/grammar_proofs/probe.cpp."""

    def __init__(self, probe: str, tokenizer_json: str, end: str) -> None:
        self.process = subprocess.Popen([probe], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.ask(tokenizer=tokenizer_json, end=end)

    def ask(self, **question: Any) -> Any:
        assert self.process.stdin
        assert self.process.stdout
        print(json.dumps(question), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def trial(self, schema: Schema, texts: list[str], walks: int) -> Trial | None:
        answer = self.ask(schema=json.dumps(schema), texts=texts, walks=walks, longest=LONGEST_WALK, closers=CLOSERS)
        return None if "refusal" in answer else Trial(**answer)

    def close(self) -> None:
        self.process.communicate()


class Library:
    """One whose matchers are driven from Python."""

    def __init__(self, tokenizer_json: str, end: str) -> None:
        self.tokenizer = Tokenizer.from_str(tokenizer_json)
        self.size = self.tokenizer.get_vocab_size()
        self.end = self.tokenizer.get_vocab()[end]
        self.mask = np.zeros((1, (self.size + 31) // 32), np.int32)
        self.random = np.random.default_rng(0)
        self.closers = [self.end, *(self.tokenizer.encode(each).ids[0] for each in CLOSERS)]

    def compile(self, schema: Schema) -> Any:
        raise NotImplementedError

    def start(self, grammar: Any) -> Any:
        raise NotImplementedError

    def fill(self, matcher: Any) -> None:
        raise NotImplementedError

    def accept(self, matcher: Any, token: int) -> None:
        raise NotImplementedError

    def allows(self, token: int) -> bool:
        return bool(self.mask[0, token // 32] >> token % 32 & 1)

    def passes(self, grammar: Any, text: str, seconds: list[float]) -> bool:
        matcher = self.start(grammar)
        for token in [*self.tokenizer.encode(text).ids, self.end]:
            start = time.perf_counter()
            self.fill(matcher)
            seconds.append(time.perf_counter() - start)
            if not self.allows(token):
                return False
            self.accept(matcher, token)
        return True

    def walk(self, grammar: Any) -> str | None:
        matcher = self.start(grammar)
        tokens: list[int] = []
        for _ in range(LONGEST_WALK):
            self.fill(matcher)
            options: Any = list(filter(self.allows, self.closers)) if self.random.random() < 0.5 else []
            if not options:
                options = np.flatnonzero(np.unpackbits(self.mask.view(np.uint8), bitorder="little"))
            if len(options) == 0:
                return None
            token = int(options[self.random.integers(len(options))])
            if token == self.end:
                return str(self.tokenizer.decode(tokens, skip_special_tokens=False))
            self.accept(matcher, token)
            tokens.append(token)
        return None

    def trial(self, schema: Schema, texts: list[str], walks: int) -> Trial | None:
        grammar = self.compile(schema)
        if grammar is None:
            return None
        trial = Trial(finished=[text for _ in range(walks) if (text := self.walk(grammar)) is not None])
        trial.passed = [self.passes(grammar, text, trial.mask_seconds) for text in texts]
        return trial


class XGrammar(Library):
    def __init__(self, tokenizer_json: str, end: str, any_order: bool) -> None:
        import xgrammar

        super().__init__(tokenizer_json, end)
        pieces = [self.tokenizer.id_to_token(token) for token in range(self.size)]
        info = xgrammar.TokenizerInfo(pieces, xgrammar.VocabType.BYTE_LEVEL, stop_token_ids=[self.end])
        self.compiler = xgrammar.GrammarCompiler(info, max_threads=2)
        self.matcher_of = xgrammar.GrammarMatcher
        self.any_order = any_order

    def compile(self, schema: Schema) -> Any:
        try:
            return self.compiler.compile_json_schema(json.dumps(schema), strict_mode=False, any_order=self.any_order)
        except RuntimeError:
            return None

    def start(self, grammar: Any) -> Any:
        return self.matcher_of(grammar)

    def fill(self, matcher: Any) -> None:
        matcher.fill_next_token_bitmask(self.mask)

    def accept(self, matcher: Any, token: int) -> None:
        matcher.accept_token(token)


class Llguidance(Library):
    def __init__(self, tokenizer_json: str, end: str) -> None:
        import llguidance

        super().__init__(tokenizer_json, end)
        self.matchers = llguidance.LLMatcher
        self.vocabulary = llguidance.LLTokenizer(tokenizer_json, eos_token=self.end)
        self.options = {"json_allow_general_unicode_escapes": True}

    def compile(self, schema: Schema) -> Any:
        grammar = self.matchers.grammar_from_json_schema(schema, defaults=self.options)
        return None if self.matchers.validate_grammar(grammar) else grammar

    def start(self, grammar: Any) -> Any:
        return self.matchers(self.vocabulary, grammar, log_level=0)

    def fill(self, matcher: Any) -> None:
        matcher.unsafe_compute_mask_ptr(self.mask.ctypes.data, self.mask.nbytes)

    def accept(self, matcher: Any, token: int) -> None:
        matcher.consume_token(token)
