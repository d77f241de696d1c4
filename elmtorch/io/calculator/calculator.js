// Reads the form, evaluates the graph and shows the results. Users' text is only ever set as textContent.
"use strict";

const MILLISECONDS_PER_DAY = 86400000;
const NUMBER_PATTERN = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i;
const THOUSANDS_PATTERN = /^[+-]?[1-9]\d{0,2}([.,])\d{3}$/;
const RESULT_DIGIT_COUNT = 4;
const RANGE_DIGIT_COUNT = 3;
const ANNOUNCED_RESULT_COUNT = 3; // a screen reader reads these after each change
const MIN_SHOWN_PROBABILITY = 0.001; // no model of a small data set supports a claim of 0% or 100%

const model = JSON.parse(document.getElementById("model").textContent);
const evaluateGraph = compileGraph(model.graph);

function computeOutputs(row) {
  return evaluateGraph(row).flatMap((data) => [...data]);
}

// Compares this browser's results on synthetic rows with those that torch computed at export.
function passesSelfTest({ rows, expected, maxDifference }) {
  return rows.every((row, rowIndex) =>
    computeOutputs(row.map(Number)).every((actual, element) => {
      const reference = Number(expected[rowIndex][element]);
      const tolerance = maxDifference * Math.max(1, Math.abs(reference));
      return Object.is(actual, reference) || Math.abs(actual - reference) <= tolerance;
    }),
  );
}

// Returns NaN for text that is not a number. A comma is read as a decimal mark.
function parseNumber(text) {
  const normalized = text.replace("\u2212", "-");
  return NUMBER_PATTERN.test(normalized) ? Number(normalized.replace(",", ".")) : NaN;
}

function readNumber(field, control) {
  const text = control.value.normalize("NFKC").trim();
  const value = parseNumber(text);
  const isMissingCode = field.missingCodes.some(
    (code) => code.toLowerCase() === text.toLowerCase() || parseNumber(code) === value,
  );
  if (text === "" || isMissingCode) return { value: NaN };
  const mark = THOUSANDS_PATTERN.exec(text)?.[1];
  if (field.ambiguousMarks.includes(mark)) {
    return { error: `${text} is ambiguous. Enter ${text.replace(mark, "")}, or ${text}0 for a decimal.` };
  }
  return Number.isFinite(value) ? { value } : { error: "Enter a number, or leave the field empty." };
}

function readCategory(field, control) {
  if (control.value === "unlisted") {
    return { value: field.pooledCode ?? NaN, unlistedLabel: control.selectedOptions[0].textContent };
  }
  return { value: control.value === "" ? NaN : Number(control.value) };
}

function readDate(field, control) {
  if (control.validity.badInput) return { error: "Complete the date, or leave the field empty." };
  return { value: control.valueAsNumber / MILLISECONDS_PER_DAY };
}

function readCell(field) {
  const readValue = { number: readNumber, category: readCategory }[field.type] ?? readDate;
  return { field, ...readValue(field, document.getElementById(`field-${field.index}`)) };
}

// Rounds to significant digits, but keeps every digit of the integer part.
function formatNumber(value, digitCount) {
  return Math.abs(value) >= 10 ** digitCount ? value.toFixed(0) : String(Number(value.toPrecision(digitCount)));
}

function formatResult({ element, labels, setLabels, emptyLabel, isProbability }, outputs) {
  const value = outputs[element];
  if (setLabels) return setLabels.filter((_, offset) => outputs[element + offset]).join(", ") || emptyLabel;
  if (labels) return labels[value];
  if (Number.isNaN(value)) return "Not available";
  if (!isProbability) return formatNumber(value, RESULT_DIGIT_COUNT);
  if (value < MIN_SHOWN_PROBABILITY) return `< ${100 * MIN_SHOWN_PROBABILITY}%`;
  if (value > 1 - MIN_SHOWN_PROBABILITY) return `> ${100 - 100 * MIN_SHOWN_PROBABILITY}%`;
  return `${(100 * value).toFixed(1)}%`;
}

function describeField(field) {
  const formatLimit = (value) =>
    field.type === "number"
      ? formatNumber(value, RANGE_DIGIT_COUNT)
      : new Date(value * MILLISECONDS_PER_DAY).toISOString().slice(0, 10);
  const hints = [];
  if (field.minimum < field.maximum) {
    const range = `${formatLimit(field.minimum)} to ${formatLimit(field.maximum)}`;
    hints.push(field.isDiscrete ? `Training values: ${range}.` : `Training range: about ${range}.`);
  }
  if (field.missingCodes?.length) hints.push(`Read as missing: ${field.missingCodes.join(", ")}.`);
  return hints.join(" ");
}

// Unchanged text is not rewritten, because a screen reader would announce it again.
function setText(id, text) {
  const element = document.getElementById(id);
  if (element.textContent !== text) element.textContent = text;
}

function showFlags(flags) {
  const list = document.getElementById("flags");
  if (list.textContent === flags.join("")) return;
  list.replaceChildren(...flags.map((flag) => Object.assign(document.createElement("li"), { textContent: flag })));
  document.getElementById("warnings").hidden = flags.length === 0;
}

// outputs is null if there is no prediction.
function showResults(outputs) {
  document.getElementById("results").hidden = outputs === null;
  const summaries = model.results.map((result, index) => {
    const value = outputs?.[result.element];
    const text = outputs ? formatResult(result, outputs) : "";
    Object.assign(document.getElementById(`result-${index}`), { value: value ?? "", textContent: text });
    if (result.isProbability) document.getElementById(`meter-${index}`).value = value || 0;
    return `${result.label}: ${text}.`;
  });
  setText("summary", outputs ? summaries.slice(0, ANNOUNCED_RESULT_COUNT).join(" ") : "");
}

function updatePrediction() {
  const cells = model.form.fields.map(readCell);
  for (const { field, error } of cells) {
    document.getElementById(`field-${field.index}`).setAttribute("aria-invalid", Boolean(error));
    setText(`error-${field.index}`, error ?? "");
  }
  const invalidNames = cells.filter((cell) => cell.error).map((cell) => cell.field.quotedName);
  const missingCount = cells.filter((cell) => Number.isNaN(cell.value)).length;
  const row = new Array(model.form.columnCount).fill(NaN);
  for (const { field, value } of cells) row[field.index] = value;

  const isValid = invalidNames.length === 0;
  const hasInput = missingCount < cells.length;
  showResults(isValid && hasInput ? computeOutputs(row) : null);
  showFlags(isValid ? listFlags(model.form, cells) : []);
  if (!isValid) setText("status", `Correct the value in ${invalidNames.join(", ")}.`);
  else if (!hasInput) setText("status", "Enter the patient's values.");
  else setText("status", missingCount ? `Values missing: ${missingCount} of ${cells.length}.` : "");
}

function initializePage() {
  if (!passesSelfTest(model.selfTest)) {
    setText("status", "This page does not reproduce the model's results in this browser, so it is disabled.");
    return;
  }
  for (const field of model.form.fields) setText(`hint-${field.index}`, describeField(field));
  const form = document.getElementById("form");
  // Typing part of a date changes no value, and so fires no input event.
  for (const eventName of ["input", "keyup"]) form.addEventListener(eventName, updatePrediction);
  form.addEventListener("submit", (event) => event.preventDefault());
  document.getElementById("clear").addEventListener("click", () => {
    form.reset();
    updatePrediction();
  });
  document.getElementById("fields").disabled = false;
  updatePrediction();
}

initializePage();
