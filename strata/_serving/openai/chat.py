"""/v1/chat/completions."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from strata import Model, Reasoning, Reply, Text
from strata._serving.choice import Answer, Call, CallBegun, CallContinued, CallEnded, Piece
from strata._serving.faults import INVALID_TOOL, disguised, with_faults_restored
from strata._serving.fields import Fields, Json
from strata._serving.openai.completions import Completion
from strata._serving.openai.logprobs import answer_logprobs, describe_logprobs
from strata._serving.openai.parameters import finish_reading, token_limit, with_format_described
from strata._serving.openai.thinking import read_thinking
from strata._serving.openai.tools import ToolReader
from strata._serving.query import Query
from strata._serving.toolbox import text_as_arguments
from strata._text.pictures import refuse_files


def read_chat(fields: Fields, query: Query) -> None:
    """All that decides the prompt."""
    messages = fields.required("messages", list)
    if not messages or not isinstance(messages[0], dict):
        raise fields.wrong("messages", "should hold one or more objects")
    refuse_files(messages)
    query.prompts = [with_faults_restored(list(map(_with_calls_to_functions, messages)))]
    tools = ToolReader(query.tools)
    tools.read_nested(fields)
    continues = fields.optional("continue_final_message", bool) or False
    if fields.optional("add_generation_prompt", bool) is continues:  # vLLM's clients send the two together
        raise fields.wrong("add_generation_prompt", "can only be the opposite of continue_final_message")
    query.options |= {
        "tool_choice": tools.read_choice(fields),
        "think": read_thinking(fields, fields.child("reasoning")),
        "template_options": fields.optional("chat_template_kwargs", dict),
        "continue_final_message": continues,
    }


def _with_calls_to_functions(message: Any) -> Any:
    match message:
        case {"tool_calls": list(calls)}:
            return message | {"tool_calls": list(map(_as_function_call, calls))}
    return message


def _as_function_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": str(name), "input": str(text)}}:
            function = {"name": name, "arguments": text_as_arguments(text)}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call


class ChatCompletion(Completion):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: Model, fields: Fields) -> None:
        super().__init__(model, fields)
        query = self.query
        read_chat(fields, query)
        query.prompts = [with_format_described(query.prompts[0], self._format)]
        query.options["max_tokens"] = token_limit(fields, "max_tokens")
        if "max_completion_tokens" in fields.given:
            query.options["max_tokens"] = token_limit(fields, "max_completion_tokens")
        if fields.optional("logprobs", bool):
            query.options["logprobs"] = fields.optional("top_logprobs", int) or 0
        elif fields.raw("top_logprobs"):
            raise fields.wrong("top_logprobs", "needs logprobs to be true")
        finish_reading(model, fields, query.options)
        # What each choice has streamed.
        self._scored: Counter[int] = Counter()
        self._calls: Counter[int] = Counter()

    def whole(self, answers: Sequence[Answer]) -> Json:
        contents = [
            {"message": self._message(each), "logprobs": self._logprobs(each.reply)} for each in answers
        ]
        return self._whole(answers, contents)

    def _message(self, answer: Answer) -> Json:
        reply = answer.reply
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if answer.calls:
            message |= {"content": reply.text or None, "tool_calls": list(map(self._call, answer.calls))}
        return message

    def _call(self, call: Call) -> Json:
        if call.text is not None:
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": call.text}}
        function = {"name": call.name, "arguments": call.arguments}
        if self.query.tools.is_custom(call.name):
            function = {"name": INVALID_TOOL, "arguments": json.dumps(disguised(call.name, call.arguments))}
        return {"id": call.id, "type": "function", "function": function}

    def _logprobs(self, reply: Reply, skipped: int = 0) -> Json | None:
        if reply.logprobs is None:
            return None
        return {"content": answer_logprobs(self.model, reply)[skipped:], "refusal": None}

    def begin(self) -> Iterator[Json]:
        for index in range(self.query.replies_each):
            yield self._chunk(index, delta={"role": "assistant", "content": ""})

    def write(self, index: int, piece: Piece) -> Iterator[Json]:
        match piece:
            case Reasoning(text):
                yield self._chunk(index, delta={"reasoning_content": text})
            case Text(text, logprobs):
                self._scored[index] += len(logprobs)
                scores = {"content": describe_logprobs(self.model, logprobs), "refusal": None}
                yield self._chunk(index, delta={"content": text}, logprobs=scores if logprobs else None)
            case Call():
                yield self._call_chunk(index, self._call(piece))
                self._calls[index] += 1
            case CallBegun(call_id, name):
                yield self._call_chunk(index, self._call(Call(call_id, name, "")))
            case CallContinued(arguments):
                yield self._call_chunk(index, {"function": {"arguments": arguments}})
            case CallEnded(rest=arguments):
                yield self._call_chunk(index, {"function": {"arguments": arguments}})
                self._calls[index] += 1
            case Answer(reply):
                rest = self._logprobs(reply, self._scored[index])
                yield self._last_chunk(index, piece, delta={}, logprobs=rest)

    def _call_chunk(self, index: int, call: Json) -> Json:
        return self._chunk(index, delta={"tool_calls": [{"index": self._calls[index]} | call]})
