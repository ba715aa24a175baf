"""The targets of fuzzing: each of strata's parsers.

Each target takes bytes. test_fuzz.py has hypothesis supply them, and fuzz.py atheris. Most targets read
their bytes as edits to a valid input, since random bytes would seldom get past its first check.
"""

import json
import struct
import zlib
from contextlib import closing, suppress
from functools import cached_property
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from data.convert import tiny

import strata
from helpers import DATA
from helpers.chats import Chat
from helpers.programs import in_file
from strata._binding import engine as binding
from strata._binding.engine import Engine, Work
from strata._binding.native import ffi
from strata._devices.conformance.cases import cases
from strata._gguf import read_header
from strata._support import checked_file
from strata.quant import convert

MINI = DATA / "flash-next-mini/flash-next-mini-Q8_0.gguf"
FAMILIES = sorted(json.loads((tiny.HERE / "checkpoints.json").read_text()))
PER_FORMAT = ("project ", "embed ")
NUMBERS = [0, 1, 2, 3, 4, 8, 31, 32, 33, 64, 255, 256, 1 << 14, 1 << 16, 1 << 24, 2**31 - 1, 2**31, 2**32 - 1]
VALUES = [
    *NUMBERS, -1, 2**63, 2**64 - 1, 0.5, -1e30, float("nan"), float("inf"), None, True, "", "a", "../a",
    "\ud83d", [], [0], [-1, 2**63], [0.5], ["a"], [[]], [None], {}, {"a": 1}, {"type": []},
]  # fmt: skip
PIECES = [
    "<tool_call>", "</tool_call>", "<|tool_call|>", "<function=book>", "<function=", "</function>", "<think>",
    "</think>", "<parameter=days>", "<parameter=tags>", "<parameter=", "</parameter>", '{"name": "book", ',
    '{"name": ', '"arguments": ', '"parameters": ', '{"days": ', '"code": ', '"tags": ', *'{}[]",:\\>\n 1é',
    "[TOOL_CALLS]", "[ARGS]", "book", "<arg_key>days</arg_key><arg_value>", "</arg_value>", "`", "```\n",
    "null", "NaN", "1e999", '"\\ud83d"', "9" * 4400, "[" * 1100, '{"a":' * 1100, "]" * 1100,
]  # fmt: skip


class Choices:
    """Bytes as a series of decisions."""

    def __init__(self, data):
        self._data = memoryview(data)

    def below(self, limit):
        size = max(1, -(-(limit - 1).bit_length() // 8))
        taken, self._data = self._data[:size], self._data[size:]
        return int.from_bytes(taken, "little") % limit

    def of(self, options):
        return options[self.below(len(options))]

    def repeat(self, most):
        """Once, and then for as long as there are bytes."""
        return (turn for turn in range(most) if turn == 0 or self._data)

    def edit_bytes(self, data, within):
        data = bytearray(data)
        for _ in self.repeat(4):
            at, kind = self.below(within), self.below(8)
            if kind == 7:
                del data[at : at + self.of([1, 8, len(data)])]
            else:
                new = bytes([self.below(256)]) if kind < 3 else struct.pack("<I", self.of(NUMBERS))
                data[at : at + len(new)] = new
        return bytes(data)

    def edit_json(self, value):
        if not isinstance(value, dict | list) or not value or self.below(8) == 7:
            return self.of(VALUES)
        copy, key = value.copy(), self.of(list(value) if isinstance(value, dict) else range(len(value)))
        if self.below(8) == 7:
            del copy[key]
        else:
            copy[key] = self.edit_json(value[key])
        return copy


class Targets:
    NAMES = ("gguf", "metadata", "safetensors", "settings", "session", "prefix", "tool_calls", "program")

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, name, data):
        getattr(self, name)(Choices(data))

    @cached_property
    def models(self):
        folders = [tiny.save(self.folder / name, *tiny.load(name)) for name in FAMILIES]
        return [(folder, convert(folder, folder.with_suffix(".gguf"))) for folder in folders]

    @staticmethod
    def converse(path):
        with (
            suppress(strata.ModelFileError, strata.BackendError, strata.ContextOverflowError),
            suppress(strata.OutOfMemoryError),
            strata.Model(path, threads=1, ram="64MiB") as model,
        ):
            model.generate([1, 2, 3], max_tokens=3)
            model.detokenize(model.tokenize("ab 1é"))

    def gguf(self, choose):
        _, path = choose.of(self.models)
        header = min(tensor.offset for tensor in read_header(path).tensors.values())
        (self.folder / "edited.gguf").write_bytes(choose.edit_bytes(path.read_bytes(), header))
        self.converse(self.folder / "edited.gguf")

    def metadata(self, choose):
        """A key of another type or size, which edits of bytes seldom make."""
        _, path = choose.of(self.models)
        header = read_header(path)
        for _ in choose.repeat(2):
            key, value = choose.of(sorted(header.metadata)), choose.of(VALUES)
            if isinstance(value, list) and all(type(item) in (int, float) for item in value):
                value = np.array(value)
            if value is None:
                del header.metadata[key]
            elif not isinstance(value, dict) and repr(value) not in ("[None]", r"'\ud83d'"):  # not in a GGUF
                header.metadata[key] = value
        with patch("strata._gguf.pack.read_header", return_value=header):
            self.converse(path)

    def convert_with(self, path, content):
        original = path.read_bytes()
        try:
            path.write_bytes(content)
            with suppress(strata.ModelFileError):
                read_header(convert(path.parent, self.folder / "converted.gguf"))
        finally:
            path.write_bytes(original)

    def safetensors(self, choose):
        path = choose.of(self.models)[0] / "model.safetensors"
        data = path.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        if choose.below(2):
            return self.convert_with(path, choose.edit_bytes(data, end))
        header = json.dumps(choose.edit_json(json.loads(data[8:end]))).encode()
        self.convert_with(path, len(header).to_bytes(8, "little") + header + data[end:])

    def settings(self, choose):
        name = choose.of(["config.json", "config.json", "tokenizer.json", "tokenizer_config.json"])
        path = choose.of(self.models)[0] / name
        self.convert_with(path, json.dumps(choose.edit_json(json.loads(path.read_text()))).encode())

    @cached_property
    def stored(self):
        """A session's file and a prefix's, of a hybrid model."""
        path, cache = dict(zip(FAMILIES, self.models, strict=True))["qwen4exp"][1], self.folder / "cache"
        tool = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}}}
        with strata.Model(path, threads=1, context=1024, cache_dir=cache) as model:
            model.generate(list(range(140)), max_tokens=1)
        with strata.Model(path, threads=1, context=1024) as model:
            session = model.session(system="ab", max_tokens=2, stop=["x"], logit_bias={1: 2.0}, tools=[tool])
            session.chat("ab")
            session.save(self.folder / "a.strata")
        prefix = max(cache.rglob("*.prefix"))
        files = {"session": (self.folder / "a.strata").read_bytes(), "prefix": prefix.read_bytes()}
        return SimpleNamespace(model=path, cache=cache, prefix_path=prefix, **files)

    @staticmethod
    def edit_stored(choose, data):
        """Mostly with the checksums mended, so that the edit reaches what lies behind them."""
        magic, version, _, size, _, _ = checked_file._HEADER.unpack_from(data)
        text, state = data[36 : 36 + size], data[36 + size :]
        match choose.below(4):
            case 0:
                return choose.edit_bytes(data, 36 + size)
            case 1:
                state = choose.edit_bytes(state, choose.of([24, 64, len(state)]))
            case _:
                text = json.dumps(choose.edit_json(json.loads(text))).encode()
        sums = zlib.crc32(text), len(text), zlib.crc32(state), len(state)
        return checked_file._HEADER.pack(magic, version, *sums) + text + state

    def session(self, choose):
        (self.folder / "edited.strata").write_bytes(self.edit_stored(choose, self.stored.session))
        with strata.Model(self.stored.model, threads=1, context=1024) as model, suppress(strata.StrataError):
            model.load_session(self.folder / "edited.strata").chat("ab", max_tokens=2)

    def prefix(self, choose):
        for path in self.stored.cache.rglob("*.prefix"):
            path.unlink()
        self.stored.prefix_path.write_bytes(self.edit_stored(choose, self.stored.prefix))
        with (
            strata.Model(self.stored.model, threads=1, context=1024, cache_dir=self.stored.cache) as model,
            suppress(strata.BackendError),
        ):
            model.generate(list(range(141)), max_tokens=2)

    @cached_property
    def chats(self):
        chats = [Chat(MINI, template) for template in (None, "hermes", "llama3", "granite", "glm", "mistral")]
        return [(chat, [chat.encode(piece) for piece in PIECES]) for chat in chats]

    def tool_calls(self, choose):
        chat, pieces = choose.of(self.chats)
        options = {name: bool(choose.below(2)) for name in ("think", "cut_off", "structured")}
        tokens = [token for _ in choose.repeat(24) for token in choose.of(pieces)]
        for call in chat.parse(tokens, **options).calls:  # each must be fit to go back into a prompt
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            turn = {"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]}
            chat.render([{"role": "user", "content": "Hi"}, turn])

    @cached_property
    def programs(self):
        """The kernels' cases, with their weights in a file, whose size the engine can check."""
        kept = ("project F16", "project Q8_0", "project Q4_K")  # of the formats, so that they do not crowd
        found = [case for name, case in cases().items() if name in kept or not name.startswith(PER_FORMAT)]
        return [in_file(case.program(), self.folder / f"weights-{i}") for i, case in enumerate(found)]

    def program(self, choose):
        program = choose.of(self.programs)
        compiled = binding.CompiledProgram(program)
        for _ in choose.repeat(4):
            op = choose.of(compiled.ops)
            struct = choose.of([op, op, op.out, *getattr(op, "in")[0:5], *op.weights[0:4]])
            fields = [name for name, field in ffi.typeof(struct).fields if field.type.kind == "primitive"]
            name = choose.of(fields)
            near = [getattr(struct, name) + change for change in (-1, 1)] + [getattr(struct, name) * 2]
            with suppress(OverflowError):
                setattr(struct, name, choose.of(choose.of([near, NUMBERS])))
        with (
            suppress(ValueError, strata.StrataError),
            patch.object(binding, "CompiledProgram", return_value=compiled),
            closing(Engine(program, context=256, threads=2, max_rows=80, max_outputs=8)) as engine,
        ):
            sequence, tokens = engine.sequence(), np.arange(70, dtype=np.int32)
            logits = np.empty((3, engine.vocabulary), np.float32)
            engine.step([Work(sequence, tokens, logits=logits, snapshot_rows=[9])])
            engine.step([Work(sequence, tokens[:3], logits=logits, decode=True, tentative=True)])
            sequence.keep(71)
            engine.step([Work(engine.restore(sequence.export()), tokens[:3], logits=logits, decode=True)])
