"""Rewrites the catalogue in pins.md from samebits.model.pins. Run it with `make docs`."""

from pathlib import Path

from samebits.model.pins import PINS

PAGE = Path(__file__).parent / "reference" / "pins.md"
MARKER = "<!-- `make docs` writes the rest from src/samebits/model/pins.py. -->\n"


def sentence(text):
    is_name = text.startswith(("torch", "cuDNN", "cuBLAS"))
    return (text if is_name else text[0].upper() + text[1:]) + "."


def section(pin):
    rows = {
        "Removes": sentence(pin.removes),
        "Cause": f"`{pin.cause}`" + (", on a GPU" if pin.on_gpu else ""),
        "How": pin.applied,
        "May cost": pin.cost,
        "Not in `all`": pin.caution and f"With it, {pin.caution}.",
        "For good": pin.lasting_fix.replace("*", r"\*"),
    }
    return f"\n### {pin.name}\n\n" + "".join(f"- **{label}:** {text}\n" for label, text in rows.items() if text)


def page():
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(map(section, PINS.values()))


if __name__ == "__main__":
    PAGE.write_text(page())
