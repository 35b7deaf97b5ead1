"""The cases of test_parallel.py, with one rank on each of four hosts.

usage: PYTHONPATH=build/python tests/namespaces.sh 4 python tests/python/match_across_hosts.py
"""

import os

import torch
import torch.distributed as dist

from parallel_support import match_one_process
from rank_pool import PATIENCE
from test_parallel import BOTH, CASES

torch.set_num_threads(1)
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
dist.init_process_group("gloo", timeout=PATIENCE)
for case in CASES.values():
    for exchange in BOTH:
        torch.manual_seed(0)
        match_one_process(dist.get_rank(), case, exchange)
print(f"rank {dist.get_rank()} matches one process in {len(CASES) * len(BOTH)} cases, forward and backward")
dist.destroy_process_group()
