"""What each rank does in test_dist_mpi.py: mpirun -n N python dist_ranks.py FUNCTION [ARGUMENT]"""

import itertools
import os
import signal
import sys
import time

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import moemesh as mm
import reference

R, P, S = mm.Replicate(), mm.Partial(), mm.Shard
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def error_of(kind, function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} raised no {kind}")


def reshard_every_pair(mesh):
    whole = np.arange(15, dtype=np.float32).reshape(5, 3)
    choices = list(itertools.product([R, P, S(0), S(1)], repeat=mesh.ndim))
    for source, target in itertools.product(choices, choices[:: mesh.ndim**2 + mesh.ndim - 1]):
        moved = mm.reshard(mm.shard_tensor(whole, mesh, source), target)
        assert_array_equal(moved.full(), whole)
        piece = whole
        for placement, size, index in zip(target, mesh.shape, mesh.coordinate, strict=True):
            if isinstance(placement, S):
                piece = np.array_split(piece, size, placement.dim)[index]
        assert P in target or np.array_equal(moved.local(), piece)


def experts_in_every_layout(mesh):
    gate, up, down, bias = normal(5, 7, 6), normal(5, 7, 6), normal(5, 6, 7), normal(5, 6)
    layouts = [(R, S(0), S(0)), (S(0), S(0), S(0)), (R, S(1), S(2)), (S(0), R, R)]
    for tokens in (1, 9):
        x, weights, ids = normal(tokens, 6), normal(tokens, 3), RNG.integers(-1, 5, (tokens, 3))
        expected = reference.experts(x, ids, weights, gate, up, down, down_bias=bias)
        for chosen in itertools.product(layouts, repeat=mesh.ndim):
            of_x, of_up, of_down = zip(*chosen, strict=True)
            own_x = mm.shard_tensor(x, mesh, of_x)
            experts = [mm.shard_tensor(weight, mesh, of_up) for weight in (gate, up)]
            experts.append(mm.shard_tensor(down, mesh, of_down))
            y = mm.moe_experts(own_x, ids, weights, *experts, down_bias=bias)
            assert_allclose(y.full(), expected, atol=2e-4)
            bad = np.full_like(ids, 5 if mm.rank() == 0 else 0)
            assert "got 5" in error_of(ValueError, mm.moe_experts, own_x, bad, weights, *experts)
            for op in (mm.moe_experts_grad, mm.moe_experts_weight_grad):
                dense = op(x, ids, weights, gate, up, down, x, down_bias=bias)
                sharded = op(own_x, ids, weights, *experts, own_x, down_bias=bias)
                for gradient, wanted in zip(sharded, dense, strict=True):
                    assert_allclose(gradient.full(), wanted, atol=1e-5 * abs(wanted).max())
                assert "got 5" in error_of(ValueError, op, own_x, bad, weights, *experts, own_x)


def block(x, weights, heads, norm):
    """Attention and an MLP, each with a residual, written once for arrays and DistTensors."""
    wq, wk, wv, wo, gate, up, down = weights
    h = norm(x)
    q, k, v = (mm.transpose(mm.reshape(h @ w, (0, heads, -1)), (1, 0, 2)) for w in (wq, wk, wv))
    mixed = mm.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v
    x = x + mm.reshape(mm.transpose(mixed, (1, 0, 2)), x.shape) @ wo
    h = norm(x)
    return x + (mm.silu(h @ gate.T) * (h @ up.T)) @ down.T


def a_block_takes_two_all_reduces(mesh):
    weights = [normal(*shape) / 6 for shape in [(32, 32)] * 4 + [(72, 32), (72, 32), (32, 72)]]
    dims = [1, 1, 1, 0, 0, 0, 1]
    sharded = [mm.shard_tensor(w, mesh, [S(dim)]) for w, dim in zip(weights, dims, strict=True)]
    for tokens, norm in itertools.product((1, 6, 300), (mm.rms_norm, lambda x: x)):
        x = expected = normal(tokens, 32) / 2
        with mm.trace() as trace:
            for _ in range(2):
                x = block(x, sharded, 4, norm)
            y = x.full()
        names = [each["name"] for event in trace.events for each in event["collectives"]]
        assert names == ["all_reduce"] * 4, (tokens, names)
        step = mm.compile(block)
        with mm.trace() as trace:
            compiled = step(step(expected, sharded, 4, norm), sharded, 4, norm).full()
        assert sum(len(event["collectives"]) for event in trace.events) == 4
        assert_array_equal(compiled, y, strict=True)
        for _ in range(2):
            expected = block(expected, weights, 4, norm)
        assert_allclose(y, expected, atol=1e-4)


def operators_and_indexing(mesh):
    a, b = normal(5, 3, 4), normal(4) + 5
    d = mm.shard_tensor(a, mesh, [S(1)])
    for expression in [
        lambda t: (2 - t) * b / 3 + 1 / (t * t + 1) - b,
        lambda t: b - -t / np.sqrt(np.float32(2)),
        lambda t: b / (b + t * 0.1),
        lambda t: a[0].T @ t @ b,
        lambda t: t.T[1:3, :, ::2] * 2,
        lambda t: t[-1].mT[None] + t[2, ..., 0, None].T,
    ]:
        assert_allclose(expression(d).full(), expression(a), atol=1e-5)
        assert_array_equal(mm.compile(expression)(d).full(), expression(d).full(), strict=True)
    with mm.trace() as trace:
        assert [each.placements for each in (d[0], d[None, 1:], d.mT)] == [[S(0)], [S(2)], [S(2)]]
    assert not trace.events
    assert np.shares_memory(d[1].T.local(), a) or d.local().size == 0
    for key in (np.s_[:, 0], np.s_[:, 1:], np.s_[..., ::2, :]):
        assert "dim 1 of DistTensor of float32 [5, 3, 4]" in error_of(
            ValueError, d.__getitem__, key
        )
    error_of(IndexError, d.__getitem__, 5)
    assert "add: y must be an array" in error_of(TypeError, d.__add__, "1")

    half = mm.shard_tensor(a.astype(np.float16), mesh, [S(0)])
    expected = (np.float32(0.1) - a.astype(np.float16).astype(np.float32)).astype(np.float16)
    assert_array_equal((np.float64(0.1) - half).full(), expected, strict=True)


def layer_in_every_plan(mesh, model):
    single = mm.MoeLayer.load(model, layer=1)
    x = normal(2, 7, 64)
    for plan in ("auto", "ep", "ep-a2a", "tp"):
        layer = mm.MoeLayer.load(model, layer=1, mesh=mesh, plan=plan)
        up = layer.spec.experts[1]
        assert np.prod(up.local().shape) * mesh.size == np.prod(up.shape)
        assert_allclose(layer(x), single(x), atol=1e-5)
        y = layer(mm.shard_tensor(x, mesh, [S(1)] * mesh.ndim))
        assert y.placements == [S(1)] * mesh.ndim
        assert_allclose(y.full(), single(x), atol=1e-5)
    missing = model if mm.rank() else model + "/missing"
    assert "missing" in error_of(
        (OSError, mm.CommunicationError), mm.MoeLayer.load, missing, mesh=mesh
    )


def errors_on_one_rank(mesh, model):
    """After each, all ranks have raised and are in step again."""
    layer, single = mm.MoeLayer.load(model, mesh=mesh), mm.MoeLayer.load(model)
    rows, x = [S(0)], normal(4, 64)
    d = mm.shard_tensor(x, mesh, rows)
    for function, good, bad in [
        (layer, x, x.astype(np.float64)),
        (layer, x, "x"),
        (lambda weights: layer.experts(x, np.zeros((4, 1), np.int32), weights), x[:, :1], None),
        (lambda axis: mm.softmax(d, axis), 0, "rows"),
        (lambda out: mm.softmax(d, 0, out=out), None, x),
        (lambda placements: mm.reshard(d, placements), [R], [S]),
        (lambda shape: mm.from_local(d.local(), mesh, rows, shape), x.shape, "shape"),
        (lambda plan: mm.MoeLayer.load(model, mesh=mesh, plan=plan), "ep", 1),
    ]:
        message = error_of(ValueError, function, bad if mm.rank() == 1 else good)
        assert mm.rank() == 1 or "on rank 1" in message, message
        x_next = normal(4, 64)
        assert_allclose(layer(x_next), single(x_next), atol=1e-5)

    def work():
        layer(x)
        return layer(x * (1 / (mm.rank() - 1)))

    kind = ZeroDivisionError if mm.rank() == 1 else mm.CommunicationError
    assert "division by zero" in error_of(kind, mm.run_together, mesh, "request", work)
    assert_allclose(mm.run_together(mesh, "request", lambda: layer(x)), single(x), atol=1e-5)
    message = error_of(mm.CommunicationError, mm.MoeLayer.load, model, mm.rank(), mesh=mesh)
    assert "layer 0" in message or "layer 1" in message


def layouts(model):
    line = mm.ProcessMesh((mm.world_size(),))
    cores = len(os.sched_getaffinity(0))
    masks = mm.from_local(
        np.array([hash(frozenset(os.sched_getaffinity(0)))]), line, [S(0)], [line.size]
    )
    sharers = np.count_nonzero(masks.full() == masks.local())
    assert mm.num_threads() <= max(cores // sharers, 1)

    meshes = [line, mm.ProcessMesh((2, 2), names=("ep", "tp"))] if line.size == 4 else [line]
    for mesh in meshes:
        reshard_every_pair(mesh)
        experts_in_every_layout(mesh)
        layer_in_every_plan(mesh, model)

    errors_on_one_rank(line, model)
    a_block_takes_two_all_reduces(line)
    operators_and_indexing(line)

    x, w, out_grad = normal(8, 6), normal(6, 4), normal(8, 4)
    with mm.trace() as trace:
        x_grad, w_grad = mm.matmul_grad(mm.shard_tensor(x, line, [S(0)]), w, out_grad)
    assert (x_grad.placements, w_grad.placements) == ([S(0)], [R])
    assert_allclose(w_grad.local(), x.T @ out_grad, atol=1e-5)
    sent = 2 * w.nbytes * (line.size - 1) // line.size
    assert trace.events[0]["collectives"] == [{"name": "all_reduce", "bytes_sent": sent}]

    last = mm.ProcessMesh((1,), ranks=[line.size - 1])
    alone = mm.reshard(x_grad, [R], mesh=last).local()
    assert (alone is None) == (last.coordinate is None)
    assert alone is None or np.allclose(alone, out_grad @ w.T, atol=1e-5)

    uneven = mm.shard_tensor(np.zeros(4 + mm.rank(), np.float32), line, [S(0)])
    assert "softmax: the ranks disagree" in error_of(mm.CommunicationError, mm.softmax, uneven)

    mm.set_batch_invariant(True)
    x = normal(33, 64)
    layer = mm.MoeLayer.load(model, mesh=line, plan="ep-a2a")
    assert_array_equal(layer(x), mm.MoeLayer.load(model)(x))


def quantised(model):
    mesh, x = mm.ProcessMesh((2,)), normal(5, 256)
    expected = mm.MoeLayer.load(model)(x)
    for plan, pack in itertools.product(("ep", "ep-a2a", "tp"), (True, False)):
        layer = mm.MoeLayer.load(model, mesh=mesh, plan=plan, pack=pack)
        assert_allclose(layer(x), expected, atol=1e-4)
    gate, _, down = layer.spec.experts
    assert gate.local().shape[1] == down.local().shape[2] == (512, 256)[mm.rank()]


def beside_mpi4py(first):
    if first == "moemesh":
        mm.rank()
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    assert (mm.rank(), mm.world_size()) == (world.rank, world.size)
    # A receive from anyone, with any tag, must not catch one of the library's messages.
    request = world.irecv()
    terms = mm.from_local(np.array([world.rank + 1]), mm.ProcessMesh((2,)), [P], (1,))
    assert terms.full() == 3
    world.send("hello", 1 - world.rank)
    assert request.wait() == "hello"


def some_of_a_hosts_ranks():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    for members in ([2, 0], [0, 3], [0, 2, 3]):  # Rank 1 never calls the library.
        if world.rank in members:
            mesh = mm.ProcessMesh((len(members),), ranks=members)
            assert mm.from_local(np.array([world.rank]), mesh, [P], (1,)).full() == sum(members)
    if world.rank == 0:
        mm.set_timeout(0.05)
        absent = mm.ProcessMesh((2,), ranks=[0, 1])
        assert "waiting for rank 1" in error_of(mm.CommunicationError, mm.barrier, absent)
    world.barrier()


def signals_and_forks():
    from mpi4py import MPI

    mesh = mm.ProcessMesh((2,))
    terms = mm.shard_tensor(np.ones(1, np.float32), mesh, [P])
    if (child := os.fork()) == 0:
        os._exit("forked child" not in error_of(mm.CommunicationError, mm.add(terms, terms).full))
    assert os.waitpid(child, 0)[1] == 0

    def wait_with(handler):
        """Rank 1 comes only once the handler has run on rank 0."""

        def heard(*_):
            MPI.COMM_WORLD.send("heard", 1)
            handler()

        if mm.rank() == 0:
            signal.signal(signal.SIGALRM, heard)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            MPI.COMM_WORLD.recv()
        return terms.full()

    assert wait_with(lambda: None) == 1
    kind = SystemExit if mm.rank() == 0 else mm.CommunicationError
    error_of(kind, wait_with, sys.exit)
    assert "rank 0 was interrupted" in error_of(mm.CommunicationError, terms.full)
    MPI.COMM_WORLD.barrier()


def large_message():
    source, target = (mm.ProcessMesh((1,), ranks=[rank]) for rank in (0, 1))
    data = np.zeros(2**31 + 5, np.uint8)
    marks = [0, 2**30 + 1, 2**31 - 1, 2**31 + 4]
    data[marks] = [1, 2, 3, 4]
    arrived = mm.reshard(mm.shard_tensor(data, source, [R]), [R], mesh=target).local()
    if mm.rank() == 1:
        assert_array_equal(arrived[marks], [1, 2, 3, 4])
        assert np.count_nonzero(arrived) == 4


def lose_a_rank(how):
    mesh = mm.ProcessMesh((2,))
    x = mm.shard_tensor(normal(4), mesh, [S(0)])
    if how == "stall":
        mm.set_timeout(0.3)
    if mm.rank() == 0:
        mm.softmax(x)
    elif how == "stall":
        time.sleep(600)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("finished", flush=True)
