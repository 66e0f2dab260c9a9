#!/usr/bin/python3
"""PETSc's conjugate gradients for the five-point Laplacian on a 64 by 64 grid.

Prints `cg_step`, the microseconds for one iteration. The solves run in PETSc's own C code."""
import glob
import sys
import time

sys.path += glob.glob("/usr/lib/petscdir/petsc*/*-real/lib/python3/dist-packages")
from petsc4py import PETSc  # noqa: E402

SIDE, SOLVES = 64, 300

matrix = PETSc.Mat().createAIJ(SIDE * SIDE, nnz=(5, 4))
for row in range(*matrix.getOwnershipRange()):
    y, x = divmod(row, SIDE)
    around = [(y - 1, x), (y, x - 1), (y, x + 1), (y + 1, x)]
    columns = [j * SIDE + i for j, i in around if 0 <= j < SIDE and 0 <= i < SIDE]
    matrix.setValues(row, [row] + columns, [4] + [-1] * len(columns))
matrix.assemble()

solution, load = matrix.createVecs()
solution.set(1)
matrix.mult(solution, load)
solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setTolerances(rtol=1e-10)
solver.solve(load, solution)

start = time.perf_counter()
for _ in range(SOLVES):
    solver.solve(load, solution)
step = (time.perf_counter() - start) / SOLVES / solver.getIterationNumber()

solution.shift(-1)
if not solution.norm(PETSc.NormType.INFINITY) < 1e-6:
    sys.exit("the solution is wrong")
PETSc.Sys.Print(f"cg_step {step * 1e6:.3f}")
