"""Rewrites a program's floats for speed, at the price of their last bits. Pure Python.

Factors that are the same throughout a launch are gathered, so that the launcher multiplies them
and a kernel applies them once. A division multiplies by a reciprocal.

What decides a step, such as a comparison or a conversion to an integer, is left as it is: there
the last bit can choose another entry of a table.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from cute_kernels.device.program import Builder, Node, Program

LAUNCHER_OPS = {"constant", "float", "integer", "to_float", "add", "sub", "mul", "div", "neg"}
_STEPS = {"floor", "ceil", "trunc", "round", "narrow"}


class Product(NamedTuple):
    """Of two nodes. None stands for 1."""

    varying: int | None
    uniform: int | None


class Relaxed(NamedTuple):
    program: Program
    unit: int | None  # the uniform node by which its result is still to be multiplied


def relax(program: Program, in_units: bool = False) -> Relaxed:
    """With `in_units`, its first argument comes in multiples of one more float, which goes last.

    Its result may then have a unit too, and it takes the hardware's tanh.
    """
    rewriter, exact = _Rewriter(), _deciding(program)
    terms: list[Product] = []
    for i, node in enumerate(program.nodes):
        operands = [terms[x] for x in node.inputs]
        if in_units and node == Node("argument", "float", (), 0):
            unit = rewriter.add("float", "float", value=program.floats)
            terms.append(Product(rewriter.copy(node, []).varying, unit))
        elif node.kind != "float" or i in exact:
            terms.append(rewriter.copy(node, operands))
        elif in_units and node.op == "tanh":
            terms.append(rewriter.copy(node._replace(op="rough_tanh"), operands))
        else:
            terms.append(rewriter.faster(node, operands))
    places = {i: rewriter.whole(terms[i]) for i in program.outputs}
    relaxed = program.renumbered(rewriter.nodes, places)
    varying, uniform = terms[program.result]
    relaxed = replace(relaxed, floats=program.floats + in_units)
    if in_units and varying is not None:
        return Relaxed(replace(relaxed, result=varying), uniform)
    return Relaxed(relaxed, None)


def _deciding(program: Program) -> set[int]:
    steps = [x for x in program.nodes if x.kind != "float" or x.op in _STEPS]
    return set(program.needed(i for node in steps for i in node.inputs))


class _Rewriter(Builder):
    def copy(self, node: Node, operands: list[Product]) -> Product:
        number = self.add(node.op, node.kind, *map(self.whole, operands), value=node.value)
        is_uniform = node.op in LAUNCHER_OPS and all(x.varying is None for x in operands)
        return Product(None, number) if is_uniform else Product(number, None)

    def faster(self, node: Node, operands: list[Product]) -> Product:
        if node.op == "mul":
            return self._times(*operands)
        if node.op == "div":
            return self._times(operands[0], self._reciprocal(operands[1]))
        if node.op == "exp":
            log2_e = Product(None, self.constant("float", math.log2(math.e)))
            return self.copy(node._replace(op="rough_exp2"), [self._times(operands[0], log2_e)])
        return self.copy(node._replace(op="rough_exp2") if node.op == "exp2" else node, operands)

    def whole(self, term: Product) -> int:
        number = self._product(*term)
        assert number is not None
        return number

    def _times(self, a: Product, b: Product) -> Product:
        if a.varying is None or b.varying is None:
            return Product(*map(self._product, a, b))
        return Product(self._product(self.whole(a), self.whole(b)), None)

    def _reciprocal(self, term: Product) -> Product:
        if term.varying is None:
            one = self.constant("float", 1)
            return Product(None, self.add("div", "float", one, self.whole(term)))
        return Product(self.add("rough_reciprocal", "float", self.whole(term)), None)

    def _product(self, a: int | None, b: int | None) -> int | None:
        return b if a is None else a if b is None else self.add("mul", "float", a, b)
