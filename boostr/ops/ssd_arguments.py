"""Argument checks of the ops in `ssd`, whose docstring gives the letters."""

from torch import Tensor

from boostr.ops.arguments import Dims, InvalidArgument, check_count, check_number

Limit = tuple[float, float]


def cumsum(
    dt: Tensor,
    a: Tensor,
    dt_bias: Tensor | None,
    chunk_size: int,
    dt_softplus: bool,
    *,
    dt_limit: Limit,
    mask: Tensor | None,
) -> None:
    _steps(Dims(), "BS", dt, a, dt_bias, dt_limit, mask)
    check_count("chunk_size", chunk_size)


def chunk_state(
    x: Tensor, b: Tensor, dt_out: Tensor, dA_cumsum: Tensor, *, seq_idx: Tensor | None
) -> None:
    _chunks(_inputs("BS", x, b=b), dt_out, dA_cumsum, seq_idx)


def state_passing(
    states: Tensor, dA_cumsum: Tensor, initial_state: Tensor | None, *, seq_idx: Tensor | None
) -> None:
    dims = Dims()
    dims.floats("states", states, "BKHPN")
    dims.floats("dA_cumsum", dA_cumsum, "BHKL")
    dims.optional_floats("initial_state", initial_state, "BHPN")
    dims.optional_integers("seq_idx", seq_idx, "BS")
    if seq_idx is not None:
        _covers("seq_idx", dims)


def chunk_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt_out: Tensor,
    dA_cumsum: Tensor,
    entering: Tensor,
    d: Tensor | None,
    *,
    seq_idx: Tensor | None,
) -> None:
    dims = _inputs("BS", x, b=b, c=c)
    _chunks(dims, dt_out, dA_cumsum, seq_idx)
    dims.floats("entering", entering, "BKHPN")
    dims.optional_floats("d", d, "H")


def scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    d: Tensor | None,
    dt_bias: Tensor | None,
    dt_limit: Limit,
    chunk_size: int,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
    mask: Tensor | None,
) -> None:
    dims = _inputs("BS", x, b=b, c=c)
    _steps(dims, "BS", dt, a, dt_bias, dt_limit, mask)
    check_count("chunk_size", chunk_size)
    dims.optional_floats("d", d, "H")
    dims.optional_floats("initial_state", initial_state, "BHPN")
    dims.optional_integers("seq_idx", seq_idx, "BS")


def step(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor,
    *,
    d: Tensor | None,
    dt_bias: Tensor | None,
    dt_limit: Limit,
    mask: Tensor | None,
) -> None:
    dims = _inputs("B", x, b=b, c=c)
    _steps(dims, "B", dt, a, dt_bias, dt_limit, mask)
    dims.floats("state", state, "BHPN")
    dims.optional_floats("d", d, "H")


def _inputs(tokens: str, x: Tensor, **grouped: Tensor) -> Dims:
    dims = Dims()
    dims.floats("x", x, tokens + "HP")
    for arg, tensor in grouped.items():
        dims.floats(arg, tensor, tokens + "GN")
        if not dims["G"] or dims["H"] % dims["G"]:
            raise InvalidArgument(arg, f"groups G that divide H={dims['H']}", list(tensor.shape))
    return dims


def _steps(
    dims: Dims,
    tokens: str,
    dt: Tensor,
    a: Tensor,
    dt_bias: Tensor | None,
    dt_limit: Limit,
    mask: Tensor | None,
) -> None:
    dims.floats("dt", dt, tokens + "H")
    dims.floats("a", a, "H")
    dims.optional_floats("dt_bias", dt_bias, "H")
    dims.optional_mask("mask", mask, tokens)
    if not isinstance(dt_limit, tuple | list) or len(dt_limit) != 2:
        raise InvalidArgument("dt_limit", "a pair (low, high)", dt_limit)
    for bound in dt_limit:
        check_number("dt_limit", bound)
    if not dt_limit[0] <= dt_limit[1]:
        raise InvalidArgument("dt_limit", "low <= high", dt_limit)


def _chunks(dims: Dims, dt_out: Tensor, dA_cumsum: Tensor, seq_idx: Tensor | None) -> None:
    dims.floats("dt_out", dt_out, "BHKL")
    dims.floats("dA_cumsum", dA_cumsum, "BHKL")
    dims.optional_integers("seq_idx", seq_idx, "BS")
    _covers("dt_out", dims)


def _covers(arg: str, dims: Dims) -> None:
    if not dims["L"] or dims["K"] != -(-dims["S"] // dims["L"]):
        got = f"K={dims['K']} chunks of L={dims['L']} for S={dims['S']} tokens"
        raise InvalidArgument(arg, "just enough chunks to cover the sequence", got)
