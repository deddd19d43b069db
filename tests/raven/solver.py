"""A symbolic solver that knows only the grammar. It imports nothing from the generator.

A panel is a list of components, and a component a list of (slot, type, size, colour, ...) tuples of levels.
"""

STEPS = (-2, -1, 1, 2)
LOOKS = {"Type": 1, "Size": 2, "Color": 3}


def rows_of(cells):
    return [cells[start : start + 3] for start in (0, 3, 6)]


def every_row(test):
    return lambda cells: all(test(*row) for row in rows_of(cells) if len(row) == 3)


def distribute_three(cells):
    lines = [*rows_of(cells), cells[0::3], cells[1::3], cells[2::3]]
    return len(set(cells)) == 3 and all(len(set(line)) == len(line) for line in lines)


def number_rules(arithmetic):
    rules = [("Progression", every_row(lambda a, b, c, d=d: b - a == c - b == d)) for d in STEPS]
    if arithmetic:
        rules += [("Arithmetic", every_row(lambda a, b, c: a + b == c))]
        rules += [("Arithmetic", every_row(lambda a, b, c: a - b == c))]
    return [*rules, ("Distribute_Three", distribute_three)]


def position_rules(slots):
    def moved(positions, d):
        return {(slot + d) % slots for slot in positions}

    return [
        ("Constant", every_row(lambda a, b, c: a == b == c)),
        *[("Progression", every_row(lambda a, b, c, d=d: moved(a, d) == b and moved(b, d) == c)) for d in STEPS],
        ("Arithmetic", every_row(lambda a, b, c: a | b == c)),
        ("Arithmetic", every_row(lambda a, b, c: a - b == c)),
        ("Distribute_Three", distribute_three),
    ]


def rules_that_hold(cells, slots):
    """For eight or nine cells of one component, the (rule, attribute) pairs that hold in each of its four groups."""
    positions = [frozenset(shape[0] for shape in cell) for cell in cells]
    layout = {(name, "Position") for name, holds in position_rules(slots) if holds(positions)}
    layout |= {(name, "Number") for name, holds in number_rules(True) if holds([len(cell) for cell in cells])}
    groups = [layout]
    for attribute, field in LOOKS.items():
        values = [sorted(shape[field] + (attribute == "Size") for shape in cell) for cell in cells]
        found = {"Constant"} if every_row(lambda a, b, c: a == b == c)(values) else set()
        if all(len(set(cell)) == 1 for cell in values):
            shared = [cell[0] for cell in values]
            rules = [("Constant", every_row(lambda a, b, c: a == b == c)), *number_rules(attribute != "Type")]
            found |= {name for name, holds in rules if holds(shared)}
        groups.append({(name, attribute) for name in found})
    return groups


def solutions(panels, slot_counts):
    """The candidates that continue at least one rule wherever the context shows any. Elsewhere there is only noise."""
    remaining = list(range(8))
    for index, slots in enumerate(slot_counts):
        context = [panel[index] for panel in panels[:8]]
        shown = rules_that_hold(context, slots)
        for candidate in remaining.copy():
            kept = rules_that_hold([*context, panels[8 + candidate][index]], slots)
            if any(before and not after for before, after in zip(shown, kept, strict=True)):
                remaining.remove(candidate)
    return remaining
