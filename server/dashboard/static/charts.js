// The readout of a page's charts, which all show the same time, and links that keep one's place.
"use strict";
{
  const REACH_PX = 6; // a pointer this near to the end of a wide gap means the point beside it
  const SHIFT_STOPS = 10; // how far an arrow key moves with Shift
  let chosen = null; // the time that is read out

  const parsed = new Map();
  function parse(text) {
    if (!parsed.has(text)) parsed.set(text, JSON.parse(text));
    return parsed.get(text);
  }

  function axisOf(panel) {
    const [since, until] = [Number(panel.dataset.since), Number(panel.dataset.until)];
    const stops = parse(panel.dataset.stops).map(([left, at, label, isGap, isExact]) => {
      return { left, at, label, isGap, isExact };
    });
    const indexOf = (time) => Math.max(0, stops.findLastIndex((stop) => stop.left <= time));
    return { since, until, stops, indexOf };
  }

  // Shows a stop, or nothing, in one chart.
  function showStop(chart, stop, index, percent) {
    const values = chart.querySelectorAll(".value");
    const spoken = [];
    chart.classList.toggle("reading", Boolean(stop));
    chart.querySelector(".when").textContent = stop?.label ?? "";
    for (const end of ["x1", "x2"]) chart.querySelector(".cursor").setAttribute(end, `${percent}%`);
    chart.querySelectorAll(".series").forEach((series, number) => {
      const reading = stop && parse(series.dataset.readings)[index];
      const [height, text] = reading ?? [0, stop && !series.matches(".reference") ? "no data" : ""];
      const marker = series.querySelector(".marker");
      marker.classList.toggle("shown", Boolean(reading));
      marker.setAttribute("cx", `${percent}%`);
      marker.setAttribute("cy", `${height}%`);
      values[number].textContent = text;
      values[number].classList.toggle("missing", !reading);
      if (text) spoken.push(values.length > 1 ? `${series.dataset.name} ${text}` : text);
    });
    const plot = chart.querySelector(".plot");
    plot.dataset.summary ??= plot.ariaValueText;
    plot.ariaValueNow = Math.floor(stop?.left ?? 0); // which a refresh leaves alone, or it would be spoken
    plot.ariaValueText = stop ? `${spoken.join(", ")}, ${stop.label}` : plot.dataset.summary;
  }

  function show(time) {
    chosen = time;
    for (const panel of document.querySelectorAll(".panel")) {
      const { since, until, stops, indexOf } = axisOf(panel);
      const index = time === null || time < since - 1 || time > until + 1 ? -1 : indexOf(time);
      const stop = stops[index];
      const at = stop?.isExact ? stop.at : (time ?? until);
      const percent = (100 * (at - since)) / (until - since || 1);
      for (const chart of panel.querySelectorAll(".chart")) showStop(chart, stop, index, percent);
    }
  }

  function timeUnder(pointer, plot) {
    const { since, until, stops, indexOf } = axisOf(plot.closest(".panel"));
    const box = plot.querySelector("svg").getBoundingClientRect();
    const perPixel = (until - since) / box.width;
    const time = Math.min(until, Math.max(since, since + (pointer.clientX - box.left) * perPixel));
    const index = indexOf(time);
    const [before, stop, after] = [stops[index - 1], stops[index], stops[index + 1]];
    if (stop.isExact) return stop.at;
    const reach = REACH_PX * perPixel;
    if ((after?.left ?? until) - stop.left < 4 * reach) return time;
    return [before, after].find((near) => near && Math.abs(near.at - time) < reach)?.at ?? time;
  }

  const plotOf = (event) => event.target.closest?.(".chart .plot");

  // A finger's reading stays until the next tap elsewhere. It is taken as the finger moves
  // sideways or lifts, and so never when the browser takes the touch for scrolling.
  let touchedAt = 0;
  let isHovering = false;
  document.addEventListener("pointerdown", (event) => (touchedAt = event.clientX));
  document.addEventListener("pointermove", (event) => {
    const plot = plotOf(event);
    if (event.pointerType === "touch") {
      if (plot && Math.abs(event.clientX - touchedAt) > REACH_PX) show(timeUnder(event, plot));
    } else if (plot || isHovering) {
      isHovering = Boolean(plot);
      show(plot ? timeUnder(event, plot) : null);
    }
  });
  document.addEventListener("pointerup", (event) => {
    const plot = plotOf(event);
    if (plot || chosen !== null) show(plot ? timeUnder(event, plot) : null);
  });
  document.addEventListener("contextmenu", (event) => {
    if (plotOf(event) && event.pointerType === "touch") event.preventDefault(); // a resting finger
  });
  document.documentElement.addEventListener("mouseleave", () => isHovering && show(null));

  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") return show(null);
    const plot = plotOf(event);
    if (!plot || event.altKey || event.ctrlKey || event.metaKey) return;
    const { stops, indexOf } = axisOf(plot.closest(".panel"));
    const first = Math.max(0, stops.findIndex((stop) => !stop.isGap));
    const last = Math.max(0, stops.findLastIndex((stop) => !stop.isGap));
    const stride = event.shiftKey ? SHIFT_STOPS : 1;
    const moved = (by) => (plot.closest(".reading") ? indexOf(chosen) + by : last);
    const index = { Home: first, End: last, ArrowLeft: moved(-stride), ArrowRight: moved(stride) }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    isHovering = false;
    show(stops[Math.min(stops.length - 1, Math.max(0, index))].at);
  });

  document.addEventListener("focusin", (event) => plotOf(event) || isHovering || show(null));
  document.addEventListener("swapped", () => {
    parsed.clear();
    show(chosen);
  });

  // A link with data-place leads to a page that has it again: at the same height, and focused.
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-place]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    const place = { href: link.href, name: link.dataset.place, top: link.getBoundingClientRect().top };
    sessionStorage.setItem("place", JSON.stringify(place));
  });
  const place = JSON.parse(sessionStorage.getItem("place"));
  sessionStorage.removeItem("place");
  if (place?.href === location.href) {
    const link = document.querySelector(`a[data-place="${CSS.escape(place.name)}"]`);
    link?.focus({ preventScroll: true });
    if (link) scrollBy(0, link.getBoundingClientRect().top - place.top);
  }
}
