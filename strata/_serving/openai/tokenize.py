"""/tokenize and /detokenize. llama.cpp and vLLM name the fields differently, and both ways are understood."""

from strata import Model
from strata._serving.fields import Fields, Json
from strata._serving.openai.chat import read_chat
from strata._serving.query import Query, prompt_ids


def tokenize(model: Model, fields: Fields) -> Json:
    with_pieces = fields.optional("with_pieces", bool)
    with_strings = fields.optional("return_token_strs", bool)
    if "messages" in fields.given:
        query = Query()
        read_chat(fields, query)
        fields.refuse_rest(harmless=["model"], neutral={"add_special_tokens": False})
        ids = query.render(model)
    else:
        ids = _encode_text(model, fields)
    answer: Json = {"tokens": ids, "count": len(ids), "max_model_len": model.context}
    if with_pieces:
        answer["tokens"] = [{"id": token, "piece": _piece(model.token_bytes(token))} for token in ids]
    if with_strings:
        answer["token_strs"] = [model.token_bytes(token).decode(errors="backslashreplace") for token in ids]
    return answer


def _encode_text(model: Model, fields: Fields) -> list[int]:
    if "prompt" in fields.given:  # vLLM adds a BOS unless told not to, and llama.cpp only if told to
        text = fields.required("prompt", str)
        adds_bos = fields.optional("add_special_tokens", bool) is not False
    else:
        text = fields.required("content", str)
        adds_bos = bool(fields.optional("add_special", bool))
    special = fields.optional("parse_special", bool) is not False
    fields.refuse_rest(harmless=["model"])
    if adds_bos and special:
        return prompt_ids(model, text)
    start = prompt_ids(model, "") if adds_bos else []
    return start + model.tokenize(text, special=special)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def detokenize(model: Model, fields: Fields) -> Json:
    ids = fields.required("tokens", list)
    if not all(type(token) is int for token in ids):
        raise fields.wrong("tokens", "should hold token ids")
    fields.refuse_rest(harmless=["model"])
    text = model.detokenize(ids)
    return {"content": text, "prompt": text}
