const byId = (id) => document.getElementById(id);

if (byId("grid")) {
  const figures = [...byId("grid").children];
  const filter = () => {
    const flag = byId("flag").value;
    const modality = byId("modality").value;
    for (const figure of figures) {
      const hasFlag = !flag || figure.dataset.flags.split(" ").includes(flag);
      figure.hidden = !hasFlag || (modality !== "" && figure.dataset.modality !== modality);
    }
    byId("shown").textContent = `${figures.filter((figure) => !figure.hidden).length} shown`;
  };
  byId("flag").onchange = byId("modality").onchange = filter;
  filter();

  for (const figure of figures) {
    figure.onclick = () => {
      byId("zoom").replaceChildren(figure.cloneNode(true));
      byId("zoom").showModal();
    };
    figure.onkeydown = (event) => event.key === "Enter" && figure.click();
  }
  byId("zoom").onclick = () => byId("zoom").close();
}
