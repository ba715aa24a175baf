"""The properties of Word's paragraphs and runs, which come from their styles unless they set their own."""

from xml.etree.ElementTree import Element

_OFF = ("0", "false", "off")


def value(element: Element | None, path: str = ".", default: str = "") -> str:
    found = None if element is None else element.find(path)
    return default if found is None else found.get("val", default)


def is_on(switch: Element | None) -> bool:
    return switch is not None and switch.get("val") not in _OFF


class Styles:
    def __init__(self, root: Element) -> None:
        self._styles = {style.get("styleId", ""): style for style in root.findall("style")}
        defaults = root.findall("style[@type='paragraph'][@default='1']")
        self._default = defaults[0].get("styleId", "") if defaults else ""

    def chain(self, name: str) -> list[Element]:
        """A style, and those that it is based on."""
        found: list[Element] = []
        while (style := self._styles.get(name)) is not None and style not in found:
            found.append(style)
            name = value(style, "basedOn")
        return found

    def of_paragraph(self, paragraph: Element) -> list[Element]:
        return self.chain(value(paragraph, "pPr/pStyle", self._default))


def first(holders: list[Element], path: str) -> Element | None:
    """The property at `path` of the first of `holders` that sets it."""
    return next((found for holder in holders if (found := holder.find(path)) is not None), None)
