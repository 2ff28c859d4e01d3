"""The time in which all cores can read some bytes, which no decoder of that size can beat."""

import os
import subprocess
import tempfile
from pathlib import Path

SOURCE = r"""
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
typedef long Line __attribute__((vector_size(64)));
_Atomic long kept; /* so that the loop cannot be left out */

int main(int count, char **words) {
  const size_t lines = atol(words[1]) / 64, bytes = (lines * 64 >> 21) + 2 << 21;
  Line *memory = aligned_alloc(1 << 21, bytes);
  madvise(memory, bytes, MADV_HUGEPAGE);
  memset(memory, count, bytes);
  double best = 1e9;
  for (int round = 0; round < 30; round++) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      Line sum = {0};
#pragma omp for
      for (size_t at = 0; at < lines; at++) {
        __builtin_prefetch(memory + at + 64);
        sum += memory[at];
      }
      for (int lane = 0; lane < 8; lane++) kept += sum[lane];
    }
    if (omp_get_wtime() - start < best) best = omp_get_wtime() - start;
  }
  printf("%g", best);
}
"""


def seconds_to_read(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        program, flags = Path(folder, "floor"), ["-O3", "-march=native", "-fopenmp", "-w"]
        subprocess.run(["cc", *flags, "-xc", "-", "-o", program], input=SOURCE.encode(), check=True)
        threads = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
        return float(subprocess.check_output([program, str(count)], env=os.environ | threads))
