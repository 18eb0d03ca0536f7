for (const slider of document.querySelectorAll(".slider")) {
  const { positions, frames } = JSON.parse(slider.querySelector("script").textContent);
  slider.querySelector("input").addEventListener("input", ({ target }) => {
    slider.querySelector("output").textContent = positions[target.value];
    slider.querySelectorAll("figure > img").forEach((image, track) => (image.src = frames[track][target.value]));
  });
}

for (const tabs of document.querySelectorAll(".tabs")) {
  const [list, ...panels] = tabs.children;
  const buttons = [...list.children];
  for (const chosen of buttons) {
    chosen.addEventListener("click", () => {
      buttons.forEach((button, index) => {
        button.setAttribute("aria-selected", button === chosen);
        panels[index].hidden = button !== chosen;
      });
      drawCharts();
    });
  }
}

// A chart is drawn when it is first shown, since a hidden one has no size.
function drawCharts() {
  for (const chart of document.querySelectorAll(".chart:not(.js-plotly-plot)")) {
    if (chart.offsetParent === null) continue;
    const { data, layout } = JSON.parse(chart.nextElementSibling.textContent);
    Plotly.newPlot(chart, data, layout, { responsive: true, displaylogo: false, showSendToCloud: false });
  }
}
drawCharts();
