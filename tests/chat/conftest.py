import pytest
from helpers.chats import open_chat


@pytest.fixture(scope="module")
def chat(request):
    model, template = {
        "xml": ("mini", None),
        "hermes": ("mini", "hermes"),
        "glm": ("mini", "glm"),
        "glm-lines": ("mini", "glm-lines"),
        "llama3": ("mini", "llama3"),
        "mistral": ("mini", "mistral"),
        "mistral-ids": ("mini", "mistral-ids"),
        "mistral-list": ("mini", "mistral-list"),
        **{
            name: ("mini", name)
            for name in ("harmony", "gemma", "minimax", "kimi", "deepseek", "deepseek-fenced")
        },
        "granite-form": ("mini", "granite"),
        "granite": ("granite", None),
        "toolless": ("smollm", None),
    }[getattr(request, "param", "xml")]
    return open_chat(request.getfixturevalue(f"{model}_path"), template)
