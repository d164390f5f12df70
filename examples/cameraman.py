"""Denoise and deblur the cameraman by total variation. Writes cameraman.png.

The photograph is by Lav Varshney (CC0), and ships with scikit-image.
"""

import numpy as np
from scipy import ndimage
from skimage import data

import optdsl as od
from optdsl.data import write_image

DENOISE = """
data noisy[h, w]
var u[h, w]
minimize 0.5*sumsq(u - noisy) + 0.08*tv(u)
"""
DEBLUR = """
data blurred[h, w], psf
var u[h, w]
minimize 0.5*sumsq(conv(u, psf) - blurred) + 0.0003*tv(u)
subject to 0 <= u <= 1
"""

rng = np.random.default_rng(0)
clean = data.camera().reshape(256, 2, 256, 2).mean(axis=(1, 3)) / 255
noisy = clean + 0.1 * rng.standard_normal(clean.shape)
psf = np.eye(11) / 11  # the camera moved along a diagonal
blurred = ndimage.convolve(clean, psf, mode="wrap") + 0.005 * rng.standard_normal(clean.shape)

panels = []
for name, seen, problem in [
    ("denoised", noisy, od.parse(DENOISE, noisy=noisy)),
    ("deblurred", blurred, od.parse(DEBLUR, blurred=blurred, psf=psf)),
]:
    result = problem.solve()
    before, after = (-10 * np.log10(np.mean((image - clean) ** 2)) for image in (seen, result["u"]))
    print(f"{name}: {result.status}; PSNR from {before:.1f} dB to {after:.1f} dB")
    panels += [seen, result["u"]]
write_image("cameraman.png", np.hstack(panels))
