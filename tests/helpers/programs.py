"""Programs of ops, for tests that hand them to something other than an Engine."""

from dataclasses import replace


def in_file(program, path):
    """The program, with its constants moved to a file."""
    with path.open("wb") as file:

        def stored(weight):
            offset = file.tell()
            file.write(weight.source + bytes(-len(weight.source) % 32))
            return replace(weight, source=path, offset=offset + weight.offset)

        program.instructions = [
            replace(op, weights=[weight and stored(weight) for weight in op.weights])
            for op in program.instructions
        ]
    return program
