import jax
import jax.numpy as jnp
import numpy as np
import pytest

from brainformer_pax.core import vocabulary
from tests.compare import assert_close, normal, with_gradients

MESHES = [None, (1, 2, 2, 2), (2, 2, 1, 2)]


def compare(
    loss, time, width, rows, dtype=jnp.float32, tolerance=1e-4, offset=0.0, table_dtype=None
):
    rng = np.random.default_rng(0)
    hidden, table = normal(rng, 4, time, width, scale=width**-0.5), normal(rng, rows, width)
    hidden[..., 0], table[:, 0] = 1, offset
    labels, weights = rng.integers(0, loss.vocab_size, (4, time)), rng.random((4, time), "f4")

    def plain(hidden, table):
        logits = hidden @ table[: loss.vocab_size].T
        log_total = jax.nn.logsumexp(logits, axis=-1)
        each = log_total - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
        return (weights * (each + loss.z_loss * log_total**2)).sum(), each

    def ours(hidden, table):
        return loss(hidden.astype(dtype), table.astype(table_dtype or dtype), labels, weights)

    assert_close(jax.jit(ours)(hidden, table), jax.jit(plain)(hidden, table), tolerance)
    if not offset:
        found, expected = (
            with_gradients(lambda *a, f=f: f(*a)[0], hidden, table) for f in (ours, plain)
        )
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize("shards", MESHES, indirect=True)
def test_loss_and_gradients_equal_the_plain_form(shards):
    compare(vocabulary.CrossEntropy(50, z_loss=0.01, chunk=5, shards=shards), 7, 16, 64)


@pytest.mark.parametrize("shards", MESHES[:2], indirect=True)
def test_tiles_that_overlap_and_that_hold_only_padding(shards):
    loss = vocabulary.CrossEntropy(37, z_loss=0.01, chunk=9, shards=shards, tile=13)
    compare(loss, 7, 16, 64)
    compare(loss, 7, 16, 64, jnp.bfloat16, 2e-2, table_dtype=jnp.float32)


@pytest.mark.parametrize("offset", [-200.0, 200.0])
def test_logits_far_from_zero(offset):
    compare(vocabulary.CrossEntropy(64), 7, 16, 64, offset=offset)


def test_bfloat16_at_a_size_that_takes_the_fused_kernels():
    compare(vocabulary.CrossEntropy(2048, 1e-4, chunk=512), 256, 128, 2048, jnp.bfloat16, 2e-2)


def test_only_one_chunk_of_logits_exists():
    ids, loss = jnp.zeros((8, 128), int), vocabulary.CrossEntropy(4096, chunk=256)
    gradient = jax.grad(lambda hidden, table: loss(hidden, table, ids, ids)[0], (0, 1))
    program = str(jax.make_jaxpr(gradient)(jnp.ones((8, 128, 16)), jnp.ones((4096, 16))))
    assert "[256,4096]" in program
    assert not any(shape in program for shape in ("1024,4096]", "128,4096]", ",256,4096]"))


@pytest.mark.parametrize("shards", MESHES, indirect=True)
def test_embedding(shards):
    rng = np.random.default_rng(0)
    table, ids = normal(rng, 64, 16), rng.integers(0, 64, (4, 30))
    found = with_gradients(lambda table: vocabulary.embed(table, ids, shards), table)
    assert_close(found, with_gradients(lambda table: table[ids], table))
