import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, Matern, WhiteKernel
from support import assert_close

from examples import mauna_loa


def test_the_posterior_matches_scikit_learn():
    years, ppm = mauna_loa.load()
    assert (len(ppm), np.isnan(ppm).sum()) == (2284, 59)
    ppm = np.r_[ppm[:-100], np.full(100, np.nan)]
    p, gaps, level = mauna_loa.START, np.isnan(ppm), np.nanmean(ppm)
    kernel = (
        p["trend_sd"] ** 2 * RBF(p["trend_length"])
        + p["season_sd"] ** 2
        * RBF(p["season_length"])
        * ExpSineSquared(p["season_shape"])
        + p["weather_sd"] ** 2 * Matern(p["weather_length"], nu=0.5)
        + WhiteKernel(p["noise_sd"] ** 2)
    )
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None)
    model.fit(years[~gaps, None], ppm[~gaps] - level)
    mean, sd = model.predict(years[gaps, None], return_std=True)
    assert_close(mauna_loa.predict(p, ppm), (level + mean, sd), 1e-7)


def test_fitting_learns_the_noise():
    noisy = 2 * np.random.default_rng(0).normal(size=100)
    assert 1.4 < mauna_loa.fit(noisy, 60)["noise_sd"] < 2.5
