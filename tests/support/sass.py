"""What the tests read from a kernel's machine code."""

import os
import re
import shutil
import subprocess
import sysconfig

LINE = re.compile(r"^\s*(?:(\.L\w+):|/\*[0-9a-f]+\*/\s+(@\S+\s+)?(.*?)\s*;)", re.MULTILINE)
WGMMA = re.compile(r"\wGMMA\.64x(\d+)x\d+\.(\w+)\S* R(\d+), (?:R(\d+))?")


def disassemble(cubin, folder):
    search = [f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin", *os.get_exec_path()]
    nvdisasm = shutil.which("nvdisasm", path=os.pathsep.join(search))
    assert nvdisasm, "nvdisasm is missing: install the project with its dev extra"
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    return subprocess.check_output([nvdisasm, "--print-code", path], text=True)


def opcodes(sass):
    """Products of fp8 (Q) and of integers (I) count as those of halves (H)."""
    found = re.findall(r"/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(\w+)", sass)
    return {re.sub(r"^[QI](G?MMA)", r"H\1", name) for name in found}


def wgmma_is_serialised(sass):
    """ptxas does this to a whole kernel, without failing, if it cannot prove the registers safe.

    Normally only the last wgmma of a batch signals the scoreboard (gsb0) that a wait looks at.
    """
    return all("gsb0" in line for line in sass.splitlines() if "GMMA" in line)


def races_with_wgmma(sass):
    """The instructions that use a sum, or overwrite an operand, of a wgmma that may still run.

    ptxas can lose sight of one at the end of a loop, and then moves reads ahead of its wait. This
    follows every path, with the groups in flight: each is its sums and its operands, as bit masks.
    """
    lines = LINE.findall(sass)
    labels = {label: i for i, (label, _, _) in enumerate(lines) if label}
    paths, seen, found = [(0, ((0, 0),))], set(), {}
    while paths:
        i, groups = paths.pop()
        while i < len(lines) and (i, groups) not in seen:
            seen.add((i, groups))
            _, condition, text = lines[i]
            if "GMMA" in text:
                groups = _with_product(groups, text)
            elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", text):
                paths += [(i + 1, groups)] * bool(condition)
                groups = groups[-1 - int(wait[1], 16) :]
            elif groups != ((0, 0),) and _collides(text, groups):
                found[i] = text
            if jump := re.match(r"BRA(\S*) (\S+, )?`\((\S+)\)", text):
                paths.append((labels[jump[3]], groups))
                condition = condition or jump[1] or jump[2]
            i = len(lines) if re.match("BRA|EXIT|BPT", text) and not condition else i + 1
    return list(found.values())


def _with_product(groups, text):
    """The last group is the open one."""
    sums, operands = groups[-1]
    if product := WGMMA.match(text):
        sums |= (1 << int(product[1]) // (4 if product[2] == "F16" else 2)) - 1 << int(product[3])
        operands |= 15 << int(product[4]) if product[4] else 0
    return (*groups[:-1], (sums, operands), *[(0, 0)] * ("gsb0" in text))[-8:]


def _collides(text, groups):
    used = sum({1 << int(x) for x in re.findall(r"\bR(\d+)", text)})
    written = sum(1 << int(x) for x in re.findall(r"^\S+ (?:P\w, )?R(\d+)", text))
    return any(used & sums or written & operands for sums, operands in groups)
