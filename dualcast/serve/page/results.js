// From the answer of /v1/report to what is shown.

const MOST_LISTED = 20, FIRST_FANS = 6;
let chosenStep = null;

/** The first of some things, and how many more there are. */
const listed = (things, each) => html("ul", {},
  things.slice(0, MOST_LISTED).map((thing) => html("li", {}, each(thing))),
  things.length > MOST_LISTED && html("li", {}, `and ${fixed(things.length - MOST_LISTED, 0)} more`));
const failureList = (failures) =>
  listed(Object.entries(failures), ([id, reason]) => [html("b", {}, id), ": ", withOptions(reason)]);
const table = (names, rows) => html("div", { class: "scroll", tabindex: 0 },
  html("table", {}, html("thead", {}, html("tr", {}, names.map((name) => html("th", {}, name)))), html("tbody", {}, rows)));
const cells = (texts, kind = "") => html("tr", { class: kind }, texts.map((text) => html("td", {}, text)));

function resultsOf(report) {
  const failed = Object.keys(report.failures).length, steps = report.fans[0].median.length;
  const fans = report.fans.map((fan) => fanCard(fan, fan.item_id));
  if (report.portfolio) fans.unshift(fanCard(report.portfolio, portfolioName(report.portfolio)));
  const grid = html("div", { class: "fans" }, fans.splice(0, FIRST_FANS));
  const showAll = () => (grid.append(...fans), more.remove());
  const more = html("button", { type: "button", click: showAll }, `Show ${counted(fans.length, "more fan")}`);
  return [
    html("div", { class: "bar" },
      html("h2", {}, `${counted(report.series, "series", "series")}, ${counted(steps, "bar")} ahead`),
      Object.entries(report.csv).map(([name, text]) =>
        html("button", { type: "button", click: () => download(`${name}.csv`, text) }, `Download ${name}.csv`))),
    failed > 0 && html("section", { id: "failures", class: "notice bad" },
      html("h2", {}, `${counted(failed, "series", "series")} could not be forecast`),
      failureList(report.failures),
      remedies(Object.values(report.failures))),
    report.notes.length > 0 && html("section", { id: "notes", class: "notice doubt" }, listed(report.notes, withOptions)),
    grid,
    html("div", { class: "bar" }, fans.length > 0 && more, report.series > report.fans.length &&
      html("p", { class: "soft" }, `${report.fans.length} of the series are drawn. The CSV files hold them all.`)),
    revisionsCard(report.revisions),
    report.risk.length > 0 && riskCard(report),
    readCard(report),
  ].filter(Boolean);
}

function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv;charset=utf-8" }));
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

const portfolioName = (portfolio) => `Portfolio${portfolio.value === null ? ", from 100" : ""}`;

function fanCard(fan, name) {
  const last = fan.past.close.at(-1), [under, over] = bandsOf(fan)[0] ?? [];
  const fact = (label, value) => html("span", { class: "soft" }, `${label} `, html("b", {}, value));
  return html("article", { class: "card fan" },
    html("header", {},
      html("h3", { title: name }, name),
      fact("last", price(last)),
      fact("median", signed(fan.median.at(-1) / last - 1)),
      under && fact(`${levelName(over.level - under.level)} range`,
        `${price(under.prices.at(-1), last)} to ${price(over.prices.at(-1), last)}`)),
    fanChart(fan, name),
    fan.fast && html("p", { class: "soft" }, "Revised from news. The dashed line is the median from prices alone."));
}

function revisionsCard(revisions) {
  const shown = Object.entries(revisions);
  const entry = ([id, revision]) => html("div", { class: "entry" },
    html("h3", {}, id, " ", html("span", { class: "chip" }, revision.summary)),
    html(revision.model_written_rationale ? "blockquote" : "p", {}, revision.rationale),
    revision.news.length === 0 ? html("p", { class: "soft" }, "No recent news.") : listed(revision.news, (item) =>
      [html("span", { class: "soft" }, [item.time, item.source].filter(Boolean).join(" · ")), " ", item.text]));
  return shown.length > 0 && html("section", { id: "revisions", class: "card" },
    html("h2", {}, "Revisions from news"),
    shown.some(([, revision]) => revision.model_written_rationale) &&
      html("p", { class: "soft" }, "A rationale that is set as a quotation is the model's own text, and may be wrong."),
    html("div", { class: "scroll", tabindex: 0 }, shown.map(entry)));
}

function riskCard(report) {
  const { risk, portfolio } = report, distinct = (name) => [...new Set(risk.map((row) => row[name]))];
  const steps = distinct("step"), levels = distinct("level").map(levelName), body = html("div");
  const names = ["Series", ...levels.flatMap((level) => [`VaR ${level}`, `ES ${level}`]), "Volatility"];
  const tabs = steps.map((step) => html("button", { type: "button", click: () => choose(step) }, counted(step, "bar")));

  function choose(step) {
    chosenStep = step;
    tabs.forEach((tab, at) => tab.setAttribute("aria-pressed", steps[at] === step));
    const groups = Map.groupBy(risk.filter((row) => row.step === step), (row) => row.item_id);
    const rows = [...groups].map(([id, own]) => cells([
      id,
      ...own.flatMap((row) => [percent(row.var), percent(row.es)]),
      percent(own[0].volatility),
      ...(portfolio ? [percent(own[0].weight, 1), percent(own.at(-1).es_share, 1)] : []),
    ], portfolio && id === "portfolio" ? "strong" : ""));
    body.replaceChildren(table([...names, ...(portfolio ? ["Weight", `Share of ES ${levels.at(-1)}`] : [])], rows));
  }

  choose(steps.includes(chosenStep) ? chosenStep : steps[0]);
  const worth = portfolio?.value ? ` The portfolio's ${portfolio.basis} is ${fixed(portfolio.value, 0)}.` : "";
  const cut = distinct("item_id").length < report.series ? " The CSV file holds the series that are not shown." : "";
  return html("section", { id: "risk", class: "card" },
    html("div", { class: "bar" }, html("h2", {}, "Risk"), html("div", { class: "tabs" }, tabs)),
    html("p", { class: "soft" },
      `Value at risk (VaR) and expected shortfall (ES) are losses, as shares of the value at the last bar.${worth}${cut}`),
    body);
}

function readCard(report) {
  const things = { prices: ["price"], news: ["item of news", "items of news"], events: ["event"] };
  const some = (names) => names.slice(0, 6).join(", ") + (names.length > 6 ? ` and ${names.length - 6} more` : "");
  const file = (own) => html("div", {},
    html("span", { class: "soft" }, own.name, " "),
    Object.entries(own.columns).map(([role, names]) => html("span", { class: "chip" }, html("span", {}, `${role}: `), some(names))),
    own.dropped.length + own.notes.length > 0 && listed([
      ...own.dropped.map((drop) => `${counted(drop.rows, "row")} left out, the first at row ${drop.first_row}: ${drop.reason}`),
      ...own.notes,
    ], withOptions));
  const kinds = Object.entries(report.read).map(([kind, reading]) => html("div", { class: "entry" },
    html("h3", {}, counted(reading.rows, ...things[kind])),
    reading.files.map(file),
    reading.more_files > 0 && html("p", { class: "soft" }, `and ${counted(reading.more_files, "more file")}`),
    reading.repeats > 0 && html("p", { class: "soft" }, `${counted(reading.repeats, "repeated row")} left out`)));
  const book = report.portfolio;
  const amounts = { weight: "weights", value: "values", shares: "counts of shares", equal: "equal weights" };
  const rows = report.fans.map(({ item_id, read }) =>
    cells([item_id, fixed(read.prices, 0), stampName(read.first), stampName(read.last), read.bar, read.calendar ?? "none"]));
  return html("section", { id: "read", class: "card" },
    html("h2", {}, "What was read"),
    kinds,
    book && html("div", { class: "entry" }, html("h3", {}, `${counted(book.positions, "position")}, as ${amounts[book.kind]}`)),
    table(["Series", "Prices", "First", "Last", "Bar", "Calendar"], rows));
}
