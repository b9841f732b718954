"""Beads on springs: the browser does the physics, schurx does the algebra."""

from functools import partial
from pathlib import Path

import anywidget
import jax
import jax.numpy as jnp
import traitlets

import schurx as sx

HERE = Path(__file__).parent
STILL_PICTURE = HERE / "spring_widget.png"

BEADS = 6
# The spring from each bead to the prior's mean, too weak to show beside the others.
GROUND = 0.0005

# A spring is (bead, bead, its slider). `rods` orders the beads from left to right.
NETWORKS = {
    "chain": {
        "springs": [(i, i + 1, "chain") for i in range(5)] + [(1, 4, "shortcut")],
        "rods": [0, 1, 2, 3, 4, 5],
        "pins": {0: 2.0, 5: -1.5},
    },
    "star": {
        "springs": [(0, i, f"spoke {i}") for i in range(1, 6)],
        "rods": [1, 2, 0, 3, 4, 5],
        "pins": {1: 2.0, 5: -2.0},
    },
}
STIFFNESS = {
    "chain": 1.0,
    "shortcut": 1.0,
    "spoke 1": 3.0,
    "spoke 2": 0.5,
    "spoke 3": 2.0,
    "spoke 4": 1.5,
    "spoke 5": 1.0,
}


@partial(jax.jit, static_argnames="edges")
def condition_on_pins(edges, weights, heights):
    """Mean and standard deviation of every bead; NaN in `heights` marks a free one."""
    precision = sx.graph_precision(edges, weights, n=BEADS, ground=GROUND)
    # `impute` is `conditional` at a fixed shape, so a new pin compiles nothing.
    mean, cov = sx.impute(jnp.zeros(BEADS), sx.inv(precision), heights)
    return mean, jnp.sqrt(sx.variance(cov))


def _within(value, low, high, what):
    if not low <= float(value) <= high:
        raise traitlets.TraitError(f"{what} must be from {low} to {high}, not {value}.")
    return float(value)


class SpringNetwork(anywidget.AnyWidget):
    """Six beads to drag and pin, with the conditional mean and ±1 sd drawn over them.

    `network` ("chain" or "star"), `pins` (bead: height) and `stiffness` (slider: value)
    follow the picture and can be assigned from Python. `posterior` holds the answer.
    """

    _esm = HERE / "spring_widget.js"
    _css = HERE / "spring_widget.css"
    _networks = traitlets.Dict(NETWORKS).tag(sync=True)
    _ground = traitlets.Float(GROUND).tag(sync=True)
    _network = traitlets.Enum(list(NETWORKS), "chain").tag(sync=True)

    pins = traitlets.Dict().tag(sync=True)
    stiffness = traitlets.Dict().tag(sync=True)
    posterior = traitlets.Dict(read_only=True).tag(sync=True)

    def __init__(self, network="chain"):
        super().__init__(stiffness=STIFFNESS)
        self.network = network
        self._condition()
        self.observe(self._condition, ["_network", "pins", "stiffness"])

    @property
    def network(self):
        return self._network

    @network.setter
    def network(self, name):
        # Not an observer: the browser sends a network together with its newest pins.
        with self.hold_sync():
            self._network = name
            self.pins = NETWORKS[name]["pins"]

    @traitlets.validate("pins")
    def _check_pins(self, proposal):
        pins = {}
        for bead, height in proposal.value.items():
            if float(bead) not in range(BEADS):
                raise traitlets.TraitError(
                    f"The beads are 0 to {BEADS - 1}, not {bead}."
                )
            pins[int(bead)] = _within(height, -3, 3, f"The height of bead {bead}")
        return pins

    @traitlets.validate("stiffness")
    def _check_stiffness(self, proposal):
        if unknown := proposal.value.keys() - STIFFNESS.keys():
            raise traitlets.TraitError(
                f"The sliders are {[*STIFFNESS]}, not {unknown}."
            )
        return (
            STIFFNESS
            | self.stiffness
            | {
                name: _within(value, 0, 5, f"The stiffness of {name!r}")
                for name, value in proposal.value.items()
            }
        )

    def _condition(self, change=None):
        springs = NETWORKS[self.network]["springs"]
        mean, sd = condition_on_pins(
            tuple((i, j) for i, j, _ in springs),
            jnp.array([self.stiffness[slider] for _, _, slider in springs]),
            jnp.array([self.pins.get(bead, jnp.nan) for bead in range(BEADS)]),
        )
        # The question goes with the answer, so the browser can tell a stale one.
        question = [self.network, self.pins, self.stiffness]
        answer = {"mean": mean.tolist(), "sd": sd.tolist(), "question": question}
        self.set_trait("posterior", answer)

    def _repr_mimebundle_(self, **kwargs):
        # A viewer with no kernel, such as a code host, shows the picture instead.
        data, metadata = super()._repr_mimebundle_(**kwargs)
        data["image/png"] = STILL_PICTURE.read_bytes()
        data["text/plain"] = "A still picture: run this cell to move the beads."
        return data, metadata | {"image/png": {"width": 720}}
