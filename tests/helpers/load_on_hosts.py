"""One host's part in loading models. It saves each one's weights, whole."""

import sys

import numpy as np
from jax.experimental import multihost_utils

import opd_jax
from opd_jax.checkpoints.load import Loader
from opd_jax.checkpoints.resolve import resolve
from opd_jax.parallel.mesh import make_mesh

coordinator, hosts, host, out, *models = sys.argv[1:]
opd_jax.connect(coordinator, int(hosts), int(host))
for number, model in enumerate(models):
    weights = Loader(make_mesh(fsdp=int(hosts), tensor=2), "float32").merged(resolve(model), "float32").weights
    np.savez(f"{out}/{number}-{host}.npz", **multihost_utils.process_allgather(weights, tiled=True))
