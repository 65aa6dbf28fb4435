"""Attention, rope and the recurrent ops in plain float64, written from their definitions."""

import numpy as np

from reference import f64, softplus


def attention(
    q, k, v, mask=None, sinks=None, scale=None, softcap=0.0, causal=False, cells=None, slopes=None
):
    q, k, v = f64(q), f64(k), f64(v)
    tokens, heads, size = q.shape
    columns = len(k if cells is None else cells)
    added = np.zeros((heads, tokens, columns)) + (0 if mask is None else f64(mask))
    is_seen = added > -np.inf
    if causal:
        is_seen &= np.tri(tokens, columns, columns - tokens, bool)
    if cells is not None:
        is_seen &= cells >= 0
        k, v = k[cells], v[cells]
    y = np.zeros((tokens, heads, v.shape[2]))
    for head in range(heads):
        shared = head // (heads // k.shape[1])
        scores = q[:, head] @ k[:, shared].T * (size**-0.5 if scale is None else scale)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        slope = 1 if slopes is None else float(slopes[head])
        scores = np.where(is_seen[head], scores + slope * added[head], -np.inf)
        sink = -np.inf if sinks is None else float(sinks[head])
        top = scores.max(1, keepdims=True, initial=max(sink, -1e300))
        weights = np.exp(scores - top)
        sums = weights.sum(1, keepdims=True) + np.exp(sink - top)
        y[:, head] = weights @ v[:, shared] / np.maximum(sums, 1e-300)
    return y


def rope(x, positions, frequencies, interleaved=False, offset=0, magnitude=1.0, axes=None):
    out, pairs = f64(x).copy(), len(frequencies)
    places = positions[:, None] if axes is None else positions[axes].T
    turns = magnitude * np.exp(1j * places * f64(frequencies))[:, None]
    first = offset + np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = (out[..., first] + 1j * out[..., second]) * turns
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def hadamard(x):
    matrix = np.ones((1, 1))
    while len(matrix) < x.shape[-1]:
        matrix = np.kron([[1, 1], [1, -1]], matrix) / np.sqrt(2)
    return f64(x) @ matrix


def _recur(step, like, state, sources=None, destinations=None):
    """`step(sequence, token, state)` returns the token's output and the next state."""
    sequences, tokens = like.shape[:2]
    sources = range(sequences) if sources is None else sources
    destinations = [sources] if destinations is None else destinations
    y, new_state = np.zeros(like.shape), f64(state).copy()
    for sequence, source in enumerate(sources):
        history = [f64(state[source])]
        for token in range(tokens):
            y[sequence, token], after = step(sequence, token, history[-1])
            history.append(after)
        for back, rows in enumerate(destinations):
            if rows[sequence] >= 0 and back < max(tokens, 1):
                new_state[rows[sequence]] = history[-1 - back]
    return y, new_state


def causal_conv(x, weight, state, silu=False, **rows):
    def step(sequence, token, earlier):
        window = np.concatenate([earlier, f64(x[sequence, token])[:, None]], 1)
        y = (window * f64(weight)).sum(1)
        return y / (1 + np.exp(-y)) if silu else y, window[:, 1:]

    return _recur(step, x, state, **rows)


def gated_delta_net(q, k, v, g, beta, state, scale=None, tiled=False, **rows):
    heads, key_heads = np.arange(v.shape[2]), q.shape[2]
    shared = heads % key_heads if tiled else heads // (len(heads) // key_heads)
    q, k, v, g, beta = f64(q)[:, :, shared], f64(k)[:, :, shared], f64(v), f64(g), f64(beta)
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)

    def step(s, t, memory):
        memory = memory * np.exp(g[s, t])[:, None]
        change = beta[s, t, :, None] * (v[s, t] - np.einsum("hvk,hk->hv", memory, k[s, t]))
        memory = memory + change[..., None] * k[s, t, :, None]
        return np.einsum("hvk,hk->hv", memory, q[s, t]), memory

    return _recur(step, v, state, **rows)


def ssm_scan(x, dt, a, b, c, state, **rows):
    b, c = (f64(each).repeat(x.shape[2] // b.shape[2], 2) for each in (b, c))
    x, steps = f64(x), softplus(f64(dt))[..., None]

    def step(s, t, memory):
        memory = memory * np.exp(steps[s, t] * f64(a))[:, None]
        memory = memory + (steps[s, t] * x[s, t])[..., None] * b[s, t, :, None]
        return np.einsum("hpn,hn->hp", memory, c[s, t]), memory

    return _recur(step, x, state, **rows)
