from . import HERE, LISTS

for name, lines in LISTS.items():
    (HERE / name).write_text("".join(f"{line}\n" for line in lines()))
