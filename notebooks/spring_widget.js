// The beads feel spring forces and nothing else. Only the markers read `posterior`.

const HEIGHT = 400;
const ZERO = 184; // pixels from the top
const REACH = 3; // a bead slides between -REACH and +REACH
const PIXELS_PER_UNIT = 52;
const KEY_STEP = 0.1;
const TAP_SLOP = 5; // pixels that a tap may wander before it is a drag

// Beads have unit mass. Damping changes the journey, never the resting place.
const TIME_PER_SECOND = 10;
const SECONDS_TO_DOUBLE = 0.4; // after a second the clock speeds up, for weak springs
const LONGEST_FRAME = 2000; // all frames, for a reader who asks for less motion
const TIME_STEP = 0.02;
const ROD_FRICTION = 0.45;
const SPRING_FRICTION = 0.2;
const AT_REST = 1e-8;
const REDUCED_MOTION = matchMedia("(prefers-reduced-motion: reduce)");

const heightY = (height) => ZERO - PIXELS_PER_UNIT * height;
const clamp = (height) => Math.max(-REACH, Math.min(REACH, height));
const signed = (height) => (height < -0.005 ? "−" : "+") + Math.abs(height).toFixed(2);

const CONTROL_KEYS = /^(Arrow.+|Home|End|Page.+|Enter| )$/;
const isOurs = (event) =>
  CONTROL_KEYS.test(event.key) && !(event.shiftKey || event.ctrlKey || event.metaKey || event.altKey);

function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
}

function appender(namespace) {
  return (parent, tag, attributes = {}, text = "") => {
    const node = parent.appendChild(document.createElementNS(namespace, tag));
    setAttributes(node, attributes);
    node.textContent = text;
    return node;
  };
}
const html = appender("http://www.w3.org/1999/xhtml");
const svg = appender("http://www.w3.org/2000/svg");

/** One semi-implicit Euler step, in place. Returns whether anything still moves. */
function step(heights, speeds, springs, ground, pins) {
  const forces = heights.map((height, i) => -ground * height - ROD_FRICTION * speeds[i]);
  for (const [i, j, stiffness] of springs) {
    const stretch = heights[j] - heights[i] + SPRING_FRICTION * (speeds[j] - speeds[i]);
    forces[i] += stiffness * stretch;
    forces[j] -= stiffness * stretch;
  }
  let moving = false;
  forces.forEach((force, i) => {
    if (i in pins) return;
    speeds[i] += TIME_STEP * force;
    heights[i] += TIME_STEP * speeds[i];
    moving ||= Math.abs(force) + Math.abs(speeds[i]) > AT_REST;
  });
  return moving;
}

/** SVG path of a coil wound round a parabola that bows `bow` pixels off the chord. */
function coil([x0, y0], [x1, y1], { turns, radius, bow = 0 }) {
  const points = [];
  for (let k = 0; k <= 12 * turns; k++) {
    const t = k / (12 * turns);
    const [dx, dy] = [x1 - x0, y1 - y0 + 4 * bow * (1 - 2 * t)];
    const taper = Math.min(1, Math.max(0, (Math.min(t, 1 - t) * turns - 1) * 1.5));
    const scale = (radius * taper) / (Math.hypot(dx, dy) || 1);
    const across = scale * Math.sin(2 * Math.PI * turns * t);
    const along = 0.55 * scale * Math.cos(2 * Math.PI * turns * t);
    const x = x0 + (x1 - x0) * t + along * dx - across * dy;
    const y = y0 + (y1 - y0) * t + 4 * bow * t * (1 - t) + along * dy + across * dx;
    points.push(`${x.toFixed(1)},${y.toFixed(1)}`);
  }
  return `M${points.join("L")}`;
}

/** Pointer and keyboard control of one bead. */
function operate(handle, { height, pin, toggle }) {
  let grab = null;
  handle.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || grab) return;
    handle.setPointerCapture(event.pointerId);
    grab = { id: event.pointerId, y: event.clientY, height: height(), dragged: false };
  });
  handle.addEventListener("pointermove", (event) => {
    if (grab?.id !== event.pointerId) return;
    const rise = grab.y - event.clientY;
    grab.dragged ||= Math.abs(rise) > TAP_SLOP;
    if (grab.dragged) pin(grab.height + rise / PIXELS_PER_UNIT);
  });
  handle.addEventListener("pointerup", (event) => {
    if (grab?.id === event.pointerId && !grab.dragged) toggle();
  });
  handle.addEventListener("lostpointercapture", (event) => {
    if (grab?.id === event.pointerId) grab = null;
  });
  const keys = {
    ArrowUp: () => pin(height() + KEY_STEP),
    ArrowRight: () => pin(height() + KEY_STEP),
    ArrowDown: () => pin(height() - KEY_STEP),
    ArrowLeft: () => pin(height() - KEY_STEP),
    Home: () => pin(-REACH),
    End: () => pin(REACH),
    Enter: toggle,
    " ": toggle,
  };
  handle.addEventListener("keydown", (event) => {
    if (!isOurs(event) || !Object.hasOwn(keys, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    keys[event.key]();
  });
}

function render({ model, el }) {
  const networks = model.get("_networks");
  const network = () => networks[model.get("_network")];
  const heights = network().rods.map(() => 0);
  const speeds = heights.slice();

  function change(values) {
    for (const [name, value] of Object.entries(values)) model.set(name, value);
    model.save_changes();
  }
  const pin = (bead, height) => change({ pins: { ...model.get("pins"), [bead]: clamp(height) } });
  function toggle(bead) {
    const { [bead]: pinnedAt, ...others } = model.get("pins");
    if (pinnedAt === undefined) pin(bead, heights[bead]);
    else change({ pins: others });
  }

  const root = html(el, "div", { class: "springs" });
  const notice = "The kernel has stopped. Run the cells again, down to this one.";
  html(root, "div", { class: "notice", role: "alert" }, notice);
  const toolbar = html(root, "div", { class: "toolbar" });
  const choice = html(toolbar, "div", { class: "choice", role: "group", "aria-label": "Network" });
  const choices = Object.entries(networks).map(([name, { pins }]) => {
    const button = html(choice, "button", { value: name }, name[0].toUpperCase() + name.slice(1));
    button.addEventListener("click", () => {
      if (name !== model.get("_network")) change({ _network: name, pins });
    });
    return button;
  });
  const legend = html(toolbar, "div", { class: "legend" });
  html(legend, "span", { class: "key-pinned" }, "pinned");
  html(legend, "span", { class: "key-free" }, "free");
  html(legend, "span", { class: "key-prior" }, "prior mean");
  html(legend, "span", { class: "key-marker" }, "conditional mean ± 1 sd");
  html(toolbar, "button", {}, "Unpin all").addEventListener("click", () => change({ pins: {} }));

  const stage = html(root, "div", { class: "stage" });
  const picture = svg(stage, "svg", { height: HEIGHT, "aria-hidden": "true" });
  const [backdrop, coilLayer, beadLayer] = [0, 1, 2].map(() => svg(picture, "g"));
  for (const tick of [-2, -1, 0, 1, 2]) {
    const y = heightY(tick);
    svg(backdrop, "line", { class: tick ? "grid" : "prior", x1: 22, x2: "100%", y1: y, y2: y });
    svg(backdrop, "text", { class: "caption", x: 0, y: y + 4 }, tick ? signed(tick).slice(0, 2) : 0);
  }
  const beads = heights.map((_, bead) => {
    const parts = {
      rod: svg(backdrop, "path", { class: "rod" }),
      band: svg(backdrop, "rect", { class: "band", width: 22, rx: 4 }),
      tether: svg(backdrop, "path", { class: "tether" }),
      body: svg(beadLayer, "g", { class: "bead" }),
      marker: svg(beadLayer, "g", { class: "marker" }),
      value: svg(beadLayer, "text", { class: "height", y: HEIGHT - 8 }),
      handle: html(stage, "div", {
        class: "handle",
        role: "slider",
        tabindex: 0,
        "aria-label": `Bead ${bead}`,
        "aria-orientation": "vertical",
        "aria-valuemin": -REACH,
        "aria-valuemax": REACH,
      }),
    };
    svg(parts.body, "circle", { r: 14 });
    svg(parts.body, "text", { y: 5 }, bead);
    svg(parts.marker, "circle", { r: 18 });
    operate(parts.handle, {
      height: () => heights[bead],
      pin: (height) => pin(bead, height),
      toggle: () => toggle(bead),
    });
    return { ...parts, whiskers: svg(parts.marker, "path") };
  });

  const panel = html(root, "div", { class: "sliders" });
  const sliders = Object.keys(model.get("stiffness")).map((name) => {
    const label = html(panel, "label");
    html(label, "span", {}, name);
    const range = { type: "range", min: 0, max: 5, step: 0.1, "aria-label": `${name} stiffness` };
    const input = html(label, "input", range);
    input.addEventListener("input", () => {
      change({ stiffness: { ...model.get("stiffness"), [name]: input.valueAsNumber } });
    });
    return { name, label, input, value: html(label, "span", { class: "value" }) };
  });
  const footer = html(root, "div", { class: "footer" });
  const readout = html(footer, "span", { class: "readout", role: "status" });
  const gap = html(footer, "span", { class: "gap" });
  const hint = "Drag a bead to pin it; tap to pin or release. Keys: Tab to a bead, then ↑ ↓ or Space.";
  html(root, "div", { class: "hint" }, hint);

  // JupyterLab takes every key unless the focused element opts out, so do that key by key.
  function claimKey(event) {
    if (!root.contains(event.target)) return;
    event.target.toggleAttribute("data-lm-suppress-shortcuts", isOurs(event));
    if (event.key !== "Escape") return;
    event.target.blur();
    root.closest("[tabindex]")?.focus({ preventScroll: true });
  }
  window.addEventListener("keydown", claimKey, true);

  // The rods close up in a narrow window, and the text keeps its size.
  let spacing = 108;
  const rodX = (slot) => 22 + spacing * (slot + 0.5);
  const slot = (bead) => network().rods.indexOf(bead);
  const centre = (bead) => [rodX(slot(bead)), heightY(heights[bead])];
  let springs = [];
  let coils = [];

  function drawBeads() {
    beads.forEach(({ body, tether, handle, value }, bead) => {
      const [x, y] = centre(bead);
      body.setAttribute("transform", `translate(${x},${y})`);
      tether.setAttribute("d", coil([x, heightY(0)], [x, y], { turns: 9, radius: 4 }));
      handle.style.left = `${x}px`;
      handle.style.top = `${y}px`;
      value.setAttribute("x", x);
      value.textContent = signed(heights[bead]);
      setAttributes(handle, {
        "aria-valuenow": heights[bead].toFixed(4),
        "aria-valuetext": `${signed(heights[bead])}, ${bead in model.get("pins") ? "pinned" : "free"}`,
      });
    });
    springs.forEach(([i, j], k) => {
      // A spring that passes other rods bows clear of their beads, as far as there is room.
      const span = Math.abs(slot(i) - slot(j));
      const middle = (heights[i] + heights[j]) / 2;
      const bow = heightY(clamp(middle + (span - 1) * (span % 2 ? -0.75 : 0.85))) - heightY(middle);
      const turns = span * Math.max(5, Math.round(spacing / 10));
      coils[k].setAttribute("d", coil(centre(i), centre(j), { turns, radius: 6, bow }));
    });
    const { mean } = model.get("posterior");
    const largest = Math.max(...heights.map((height, bead) => Math.abs(height - mean[bead])));
    gap.textContent = root.classList.contains("stale")
      ? "waiting for Python"
      : `physics and algebra differ by ${largest.toFixed(3)}`;
  }

  function drawMarkers() {
    const { mean, sd, question } = model.get("posterior");
    const current = ["_network", "pins", "stiffness"].map((name) => model.get(name));
    root.classList.toggle("stale", JSON.stringify(question) !== JSON.stringify(current));
    beads.forEach(({ marker, whiskers, band }, bead) => {
      const [x, y, half] = [rodX(slot(bead)), heightY(mean[bead]), PIXELS_PER_UNIT * sd[bead]];
      const arm = (sign) => `M0,${18 * sign}V${half * sign}m-11,0h22`;
      const transform = `translate(${x},${y})`;
      setAttributes(marker, { transform, "data-mean": mean[bead], "data-sd": sd[bead] });
      whiskers.setAttribute("d", half > 18 ? arm(1) + arm(-1) : "");
      setAttributes(band, { x: x - 11, y: y - half, height: 2 * half });
    });
  }

  let frame = null;
  let changedAt = 0;
  function animate(now, before) {
    // A hidden tab gets no frames, and need not catch up on all that it missed.
    const seconds = Math.min((now - before) / 1000, 0.25);
    const haste = 2 ** (Math.max((now - changedAt) / 1000 - 1, 0) / SECONDS_TO_DOUBLE);
    const usual = Math.min(seconds * TIME_PER_SECOND * haste, LONGEST_FRAME);
    const duration = REDUCED_MOTION.matches ? LONGEST_FRAME : usual;
    const [ground, pins] = [model.get("_ground"), model.get("pins")];
    let moving = true;
    for (let t = 0; moving && t < duration; t += TIME_STEP) {
      moving = step(heights, speeds, springs, ground, pins);
    }
    drawBeads();
    stage.dataset.moving = moving;
    frame = moving ? requestAnimationFrame((next) => animate(next, now)) : null;
  }

  function update() {
    const [pins, stiffness] = [model.get("pins"), model.get("stiffness")];
    springs = network().springs.map(([i, j, name]) => [i, j, stiffness[name]]);
    coilLayer.replaceChildren();
    coils = network().springs.map(([, , name]) => {
      const width = 1.4 * Math.sqrt(stiffness[name]);
      return svg(coilLayer, "path", { class: "coil", "data-slider": name, "stroke-width": width });
    });
    beads.forEach(({ rod, body, value }, bead) => {
      if (bead in pins) [heights[bead], speeds[bead]] = [pins[bead], 0];
      rod.setAttribute("d", `M${rodX(slot(bead))},${heightY(REACH) - 16}V${heightY(-REACH) + 16}`);
      for (const part of [body, value]) part.classList.toggle("pinned", bead in pins);
    });
    for (const button of choices) {
      button.setAttribute("aria-pressed", button.value === model.get("_network"));
    }
    for (const { name, label, input, value } of sliders) {
      label.hidden = !network().springs.some((spring) => spring[2] === name);
      input.value = stiffness[name];
      value.textContent = stiffness[name].toFixed(1);
    }
    const pinned = Object.entries(pins).map(([bead, at]) => `bead ${bead} at ${signed(at)}`);
    readout.textContent = `Pinned: ${pinned.join(", ") || "none"}`;
    drawMarkers();
    drawBeads();
    stage.dataset.moving = true;
    changedAt = performance.now();
    frame ??= requestAnimationFrame((now) => animate(now, now));
  }

  for (const name of ["_network", "pins", "stiffness", "posterior"]) {
    model.on(`change:${name}`, update);
  }
  update();
  model.on("comm_live_update", () => root.classList.add("stopped"));
  model.on("change:posterior", () => root.classList.remove("stopped"));
  const resizing = new ResizeObserver(() => {
    spacing = (stage.clientWidth - 22) / heights.length;
    update();
  });
  resizing.observe(stage);
  return () => {
    cancelAnimationFrame(frame);
    resizing.disconnect();
    window.removeEventListener("keydown", claimKey, true);
  };
}

export default { render };
