"""Recover an image from a sixth of its Fourier coefficients. Writes fourier_sensing.png."""

import numpy as np

import optdsl as od
from optdsl.data import write_image

MODEL = """
data seen[h, w], mask[h, w]
var u[h, w]
minimize 0.5*sumsq(mask*fft(u) - seen) + 0.001*tv(u)
subject to u >= 0
"""

side = 192
rows, columns = np.mgrid[:side, :side] / side - 0.5
truth = np.zeros((side, side))
for row, column, height, width, shade in [
    (0, 0, 0.45, 0.36, 0.9),
    (0, 0, 0.42, 0.33, 0.25),
    (-0.05, -0.12, 0.2, 0.07, 0.05),
    (-0.05, 0.12, 0.15, 0.06, 0.55),
    (0.27, 0, 0.04, 0.1, 0.7),
    (-0.3, 0, 0.02, 0.02, 1.0),
]:
    truth[np.hypot((rows - row) / height, (columns - column) / width) < 1] = shade

# As a scanner does, sample the low frequencies most densely.
rng = np.random.default_rng(0)
frequency = np.fft.ifftshift(np.hypot(rows, columns))
mask = rng.random((side, side)) < 1 / (1 + (frequency / 0.125) ** 2)
seen = mask * np.fft.fft2(truth, norm="ortho")

result = od.parse(MODEL, seen=seen, mask=mask).solve()
zero_filled = np.fft.ifft2(seen, norm="ortho").real
before, after = (
    np.linalg.norm(image - truth) / np.linalg.norm(truth) for image in (zero_filled, result["u"])
)
print(f"{result.status}; {mask.mean():.0%} sampled; error from {before:.1%} to {after:.1%}")
write_image("fourier_sensing.png", np.hstack([truth, np.fft.fftshift(mask), zero_filled, result["u"]]))
