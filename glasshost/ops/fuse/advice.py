"""What to write in place of what a fused function cannot take."""

FOR_MASKS = "pass a mask as zeros and ones of that type, and write mask != 0 in the function"
FOR_TABLES = "to read an entry of a table for each problem, pass gh.Take(table, index)"

_BY_MASK = "an index cannot be a traced value, so select with a mask, as in "

# By the function's name in any library.
ADVICE = {
    "pinv": "at full column rank write solve(a.T @ a, a.T), or else build it from svd",
    "lstsq": "at full column rank write q, r = qr(a), and then solve(r, q.T @ b)",
    "argmax": _BY_MASK + "np.where(x == x.max(), y, -np.inf).max() for y[x.argmax()]",
    "argmin": _BY_MASK + "np.where(x == x.min(), y, -np.inf).max() for y[x.argmin()]",
}
