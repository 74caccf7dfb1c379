"""Makes a failing program short, by trying simpler ones while they fail in the same way."""

from tests.random_programs.arithmetic.program import SOURCES, Output, walk


def report(seed, program, check):
    """Describe the failure of `program`, which `check` finds."""
    verdict, tried = check(program), {str(program)}
    while verdict.failure:
        for candidate in map(_pruned, _simpler(program)):
            if str(candidate) not in tried:
                tried.add(str(candidate))
                if (found := check(candidate)).failure == verdict.failure:
                    program, verdict = candidate, found
                    break
        else:
            break
    failure = verdict.failure or "a failure that did not come again"
    return f"Seed {seed}: {failure}. {verdict.message}\n{program}\n"


def _simpler(program):
    """Yield programs with fewer outputs, replicas or statements, the boldest change first."""
    outputs, everything = program.outputs, list(walk(program.statements))
    if len(outputs) > 1:
        order = {statement.name: i for i, statement in enumerate(program.statements)}
        outputs = tuple(sorted(outputs, key=lambda output: order[output.name]))
        half = len(outputs) // 2
        yield from (program._replace(outputs=part) for part in (outputs[:half], outputs[half:]))
        for i in range(len(outputs)):
            yield program._replace(outputs=outputs[:i] + outputs[i + 1 :])
    for statement in program.statements:
        if len(outputs) == 1 and statement.name == outputs[0].name:
            for name in statement.operands:
                yield program._replace(outputs=(Output(name),))
    if not any("group" in statement.attrs for statement in everything):
        yield program._replace(replicas=1, devices=1)
    yield program._replace(devices=1)

    types = {statement.name: (statement.shape, statement.dtype) for statement in everything}
    for site in reversed([s for s in everything if s.body]):  # An outer site comes first.
        types[site.parameter] = types[site.operands[0]]
    for statement in reversed(everything):
        if statement.op not in SOURCES and statement in program.statements:
            attrs = {"kind": "normal", "extremes": 60, "seed": 0}
            source = statement._replace(op="input", operands=(), attrs=attrs).with_bodies(
                lambda _: ()
            )
            statements = tuple(source if s is statement else s for s in program.statements)
            yield program._replace(statements=statements)
        if statement.otherwise and statement in program.statements:
            one_way = statement._replace(otherwise=())
            statements = tuple(one_way if s is statement else s for s in program.statements)
            yield program._replace(statements=statements)
        for name in statement.operands:
            if types[name] == types[statement.name]:
                yield _bypassed(program, statement.name, name)


def _bypassed(program, old, new):
    """Return `program` with all the readers of one tensor reading another."""

    def in_body(body):
        body = tuple(map(renamed, body))
        return body[:-1] if [s.name for s in body[-2:]] == [new, old] else body

    def renamed(statement):
        operands = tuple(new if name == old else name for name in statement.operands)
        return statement._replace(operands=operands).with_bodies(in_body)

    outputs = tuple(Output(new if name == old else name, route) for name, route in program.outputs)
    return program._replace(statements=tuple(map(renamed, program.statements)), outputs=outputs)


def _pruned(program):
    needed = {output.name for output in program.outputs}

    def live(statements):
        kept = []
        for statement in reversed(statements):
            if statement.name in needed:
                results = statement.body[-1:] + statement.otherwise[-1:]
                needed.update(statement.operands, [inner.name for inner in results])
                kept.append(statement.with_bodies(live))
        return tuple(reversed(kept))

    return program._replace(statements=live(program.statements))
