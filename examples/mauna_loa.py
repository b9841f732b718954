"""Learn a Gaussian process on the Mauna Loa CO₂ record, fill its gaps and forecast.

The weekly record is by C. D. Keeling and T. P. Whorf, of the Scripps Institution of
Oceanography, as statsmodels ships it.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from statsmodels.datasets import co2
from tqdm import trange

import schurx as sx

# Standard deviations are in ppm, and lengths in years.
START = {
    "trend_sd": 60.0,
    "trend_length": 60.0,
    "season_sd": 2.5,
    "season_length": 90.0,
    "season_shape": 1.3,
    "weather_sd": 0.7,
    "weather_length": 1.0,
    "noise_sd": 0.4,
}
WEEK = 7 / 365.25


def load():
    """Years, and concentrations with NaN in the weeks that were missed."""
    record = co2.load_pandas().data["co2"]
    days = (record.index - np.datetime64("1958-01-01")).days.to_numpy()
    return 1958 + days / 365.25, record.to_numpy()


def covariance(p, weeks):
    """A slow trend, a yearly cycle that drifts, rough weather, and weekly noise."""
    week = jnp.arange(weeks)
    lag = WEEK * week
    trend = p["trend_sd"] ** 2 * jnp.exp(-0.5 * (lag / p["trend_length"]) ** 2)
    cycle = 2 * (jnp.sin(jnp.pi * lag) / p["season_shape"]) ** 2
    season = p["season_sd"] ** 2 * jnp.exp(
        -0.5 * (lag / p["season_length"]) ** 2 - cycle
    )
    weather = p["weather_sd"] ** 2 * jnp.exp(-lag / p["weather_length"])
    # Weeks are evenly spaced, so the kernel is needed only once for each lag.
    kernel = (trend + season + weather)[jnp.abs(week[:, None] - week)]
    return sx.add_noise(kernel, p["noise_sd"] ** 2)


def fit(ppm, steps):
    """The parameters that make the record most probable."""
    level, seen = np.full(len(ppm), np.nanmean(ppm)), ~np.isnan(ppm)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.15, steps))

    def loss(logs):
        cov = covariance(jax.tree.map(jnp.exp, logs), len(ppm))
        return -sx.log_prob(level, cov, ppm, mask=seen)

    @jax.jit
    def step(logs, state):
        value, gradient = jax.value_and_grad(loss)(logs)
        change, state = optimizer.update(gradient, state)
        return optax.apply_updates(logs, change), state, value

    logs = jax.tree.map(np.log, START)
    state = optimizer.init(logs)
    for _ in (progress := trange(steps, desc="Learning the kernel")):
        logs, state, value = step(logs, state)
        progress.set_postfix(log_prob=f"{-value:.1f}")
    return {name: float(np.exp(value)) for name, value in logs.items()}


def predict(parameters, ppm):
    """The mean and standard deviation of each week that is NaN."""
    level, seen = np.full(len(ppm), np.nanmean(ppm)), ~np.isnan(ppm)

    @jax.jit
    def posterior(parameters):
        cov = covariance(parameters, len(ppm))
        mean, cov = sx.conditional(level, cov, seen, ppm[seen])
        return mean, jnp.sqrt(sx.variance(cov))

    return posterior(parameters)


def plot(years, ppm, mean, sd, path):
    filled, band = ppm.copy(), np.zeros_like(ppm)
    filled[np.isnan(ppm)], band[np.isnan(ppm)] = mean, 2 * sd
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    whole, close = figure.subplots(1, 2, width_ratios=[2, 1])
    for axes in (whole, close):
        axes.plot(
            years, ppm, "k.", markersize=1 if axes is whole else 4, label="measured"
        )
        axes.plot(
            years,
            np.where(band > 0, filled, np.nan),
            "C1.-",
            ms=2,
            lw=0.8,
            label="conditional mean",
        )
        axes.fill_between(
            years,
            filled - band,
            filled + band,
            color="C1",
            alpha=0.3,
            lw=0,
            label="±2 sd",
        )
    whole.set(
        title="Weekly CO₂ at Mauna Loa, and a forecast", xlabel="year", ylabel="ppm"
    )
    close.set(
        title="The gaps of 1962 to 1964",
        xlabel="year",
        xlim=(1962.4, 1965),
        ylim=(314, 324),
        xticks=[1963, 1964, 1965],
    )
    whole.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--output", type=Path, default=Path("build/mauna_loa.png"))
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    years, ppm = load()
    print(f"{len(ppm)} weeks, {np.isnan(ppm).sum()} of them missing")
    parameters = fit(ppm, options.steps)
    for name, value in parameters.items():
        print(f"{name:>15} {value:8.3f}")
    ahead = years[-1] + WEEK * np.arange(1, 10 * 52)
    years, ppm = np.r_[years, ahead], np.r_[ppm, np.full_like(ahead, np.nan)]
    plot(years, ppm, *predict(parameters, ppm), options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
