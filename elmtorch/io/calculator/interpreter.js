// Evaluates the graphs that graph.py serializes. A tensor is {shape, data}, with data a row-major Float64Array.
// Each node states the shape and dtype of its result, so an operator returns only the data.
"use strict";

const ARRAY_TYPES = { float64: Float64Array, float32: Float32Array, int: Int32Array, bool: Uint8Array };
const CASTS = { float32: Math.fround, int: Math.trunc, bool: (value) => value !== 0 };

function countElements(shape) {
  return shape.reduce((product, size) => product * size, 1);
}

function wrapIndex(index, length) {
  return index < 0 ? index + length : index;
}

// Returns getValue(index) for each multi-index of shape, in row-major order.
function tabulateElements(shape, getValue) {
  const data = new Float64Array(countElements(shape));
  const index = shape.map(() => 0);
  for (let offset = 0; offset < data.length; offset++) {
    data[offset] = getValue(index);
    for (let axis = shape.length - 1; axis >= 0 && ++index[axis] === shape[axis]; axis--) index[axis] = 0;
  }
  return data;
}

// Reads one element of a tensor or a scalar, broadcasting it to the rank of index.
function getElement(tensor, index) {
  if (typeof tensor !== "object") return Number(tensor);
  const { shape, data } = tensor;
  const skippedAxisCount = index.length - shape.length;
  let offset = 0;
  for (let axis = 0; axis < shape.length; axis++) {
    offset = offset * shape[axis] + (shape[axis] === 1 ? 0 : index[skippedAxisCount + axis]);
  }
  return data[offset];
}

function replaceAxis(index, dim, position) {
  const result = [...index];
  result[wrapIndex(dim, index.length)] = position;
  return result;
}

function sumValues(values) {
  return values.reduce((sum, value) => sum + value, 0);
}

function findMaximum(values) {
  return values.reduce((maximum, value) => Math.max(maximum, value), -Infinity);
}

function findMinimum(values) {
  return values.reduce((minimum, value) => Math.min(minimum, value), Infinity);
}

// As in torch, NaN is the extreme value, and the first of several ties is returned.
function findIndexOf(values, extreme) {
  return values.findIndex((value) => value === extreme || Number.isNaN(value));
}

function computeSoftmax(values) {
  const maximum = findMaximum(values);
  const exponentials = values.map((value) => Math.exp(value - maximum));
  const total = sumValues(exponentials);
  return exponentials.map((value) => value / total);
}

function accumulateValues(values, combine) {
  let total;
  return values.map((value, position) => (total = position === 0 ? value : combine(total, value)));
}

// Only the first compute.length arguments are operands. An omitted optional operand is passed as undefined.
function createElementwise(compute) {
  return (shape, ...parameters) => {
    const operands = parameters.slice(0, compute.length);
    return tabulateElements(shape, (index) =>
      compute(...operands.map((operand) => (operand === null ? undefined : getElement(operand, index)))),
    );
  };
}

// No dims, or an empty list of them, reduces every axis.
function createReduction(reduce) {
  return (shape, x, dims) => {
    const listedAxes = [dims ?? []].flat().map((dim) => wrapIndex(dim, x.shape.length));
    const isReduced = x.shape.map((_, axis) => listedAxes.length === 0 || listedAxes.includes(axis));
    const outerShape = x.shape.map((size, axis) => (isReduced[axis] ? 1 : size));
    const innerShape = x.shape.map((size, axis) => (isReduced[axis] ? size : 1));
    return tabulateElements(outerShape, (outer) =>
      reduce(tabulateElements(innerShape, (inner) => getElement(x, inner.map((step, axis) => step + outer[axis])))),
    );
  };
}

// transform maps the values along dim to as many values.
function createLaneTransform(transform) {
  return (shape, x, dim) => {
    const length = shape.at(dim);
    const stride = countElements(shape.slice(wrapIndex(dim, shape.length) + 1));
    const data = new Float64Array(x.data.length);
    for (let lane = 0; lane < data.length / length; lane++) {
      const start = Math.floor(lane / stride) * stride * length + (lane % stride);
      const values = Array.from({ length }, (_, position) => x.data[start + position * stride]);
      transform(values).forEach((value, position) => (data[start + position * stride] = value));
    }
    return data;
  };
}

// For operators that only move elements: mapIndex(index, x, ...arguments) is the index of the source element.
function createReindexing(mapIndex) {
  return (shape, x, ...parameters) =>
    tabulateElements(shape, (index) => getElement(x, mapIndex(index, x, ...parameters)));
}

function getData(shape, x) {
  return x.data;
}

// Multiplies matrices, or batches of them.
function multiplyMatrices(shape, left, right) {
  const [rowCount, columnCount] = shape.slice(-2);
  const innerCount = left.shape.at(-1);
  const data = new Float64Array(countElements(shape));
  for (let row = 0; row < data.length / columnCount; row++) {
    const rightStart = Math.floor(row / rowCount) * innerCount * columnCount;
    for (let inner = 0; inner < innerCount; inner++) {
      const factor = left.data[row * innerCount + inner];
      for (let column = 0; column < columnCount; column++) {
        data[row * columnCount + column] += factor * right.data[rightStart + inner * columnCount + column];
      }
    }
  }
  return data;
}

function concatenateTensors(shape, tensors, dim) {
  const outerCount = countElements(shape.slice(0, wrapIndex(dim, shape.length)));
  const data = new Float64Array(countElements(shape));
  let offset = 0;
  for (let outer = 0; outer < outerCount; outer++) {
    for (const tensor of tensors) {
      const chunkSize = tensor.data.length / outerCount;
      data.set(tensor.data.subarray(outer * chunkSize, (outer + 1) * chunkSize), offset);
      offset += chunkSize;
    }
  }
  return data;
}

// padding holds the sizes before and after each axis, starting from the last axis.
function padTensor(shape, x, padding, value) {
  return tabulateElements(shape, (index) => {
    const source = index.map((position, axis) => position - (padding[2 * (shape.length - 1 - axis)] ?? 0));
    const isInside = source.every((position, axis) => position >= 0 && position < x.shape[axis]);
    return isInside ? getElement(x, source) : value;
  });
}

// By ATen name. Each takes the result's shape, followed by the arguments of its ATen schema.
// graph.py reads the keys, one on each line, to reject a model that needs another operator.
const OPERATORS = {
  abs: createElementwise(Math.abs),
  add: createElementwise((left, right, alpha) => left + alpha * right),
  clamp: createElementwise((value, min, max) => Math.min(Math.max(value, min ?? -Infinity), max ?? Infinity)),
  clamp_max: createElementwise(Math.min),
  clamp_min: createElementwise(Math.max),
  cos: createElementwise(Math.cos),
  div: createElementwise((left, right) => left / right),
  eq: createElementwise((left, right) => left === right),
  exp: createElementwise(Math.exp),
  expm1: createElementwise(Math.expm1),
  ge: createElementwise((left, right) => left >= right),
  gt: createElementwise((left, right) => left > right),
  isnan: createElementwise(Number.isNaN),
  le: createElementwise((left, right) => left <= right),
  log: createElementwise(Math.log),
  log1p: createElementwise(Math.log1p),
  logical_and: createElementwise((left, right) => left !== 0 && right !== 0),
  logical_not: createElementwise((value) => value === 0),
  logical_or: createElementwise((left, right) => left !== 0 || right !== 0),
  lt: createElementwise((left, right) => left < right),
  masked_fill: createElementwise((value, mask, replacement) => (mask ? replacement : value)),
  maximum: createElementwise(Math.max),
  minimum: createElementwise(Math.min),
  mul: createElementwise((left, right) => left * right),
  ne: createElementwise((left, right) => left !== right),
  neg: createElementwise((value) => -value),
  pow: createElementwise(Math.pow),
  reciprocal: createElementwise((value) => 1 / value),
  relu: createElementwise((value) => Math.max(value, 0)),
  rsub: createElementwise((left, right, alpha) => right - alpha * left),
  sigmoid: createElementwise((value) => 1 / (1 + Math.exp(-value))),
  sign: createElementwise((value) => (value > 0) - (value < 0)),
  sin: createElementwise(Math.sin),
  sqrt: createElementwise(Math.sqrt),
  sub: createElementwise((left, right, alpha) => left - alpha * right),
  tanh: createElementwise(Math.tanh),
  where: createElementwise((condition, left, right) => (condition ? left : right)),

  all: createReduction((values) => values.every((value) => value !== 0)),
  amax: createReduction(findMaximum),
  amin: createReduction(findMinimum),
  any: createReduction((values) => values.some((value) => value !== 0)),
  argmax: createReduction((values) => findIndexOf(values, findMaximum(values))),
  mean: createReduction((values) => sumValues(values) / values.length),
  sum: createReduction(sumValues),

  _softmax: createLaneTransform(computeSoftmax),
  cumprod: createLaneTransform((values) => accumulateValues(values, (total, value) => total * value)),
  cumsum: createLaneTransform((values) => accumulateValues(values, (total, value) => total + value)),

  addmm: (shape, bias, left, right, beta, alpha) =>
    OPERATORS.add(
      shape,
      { shape, data: OPERATORS.mul(shape, bias, beta) },
      { shape, data: multiplyMatrices(shape, left, right) },
      alpha,
    ),
  bmm: multiplyMatrices,
  mm: multiplyMatrices,
  mv: (shape, matrix, vector) => multiplyMatrices([...shape, 1], matrix, vector),

  _to_copy: getData,
  _unsafe_view: getData,
  alias: getData,
  clone: getData,
  squeeze: getData,
  unsqueeze: getData,
  view: getData,

  cat: concatenateTensors,
  constant_pad_nd: padTensor,
  expand: createReindexing((index) => index),
  flip: createReindexing((index, x, dims) =>
    dims.reduce((source, dim) => replaceAxis(source, dim, x.shape.at(dim) - 1 - index.at(dim)), index),
  ),
  full_like: (shape, x, value) => tabulateElements(shape, () => value),
  gather: createReindexing((index, x, dim, positions) => replaceAxis(index, dim, getElement(positions, index))),
  index_select: createReindexing((index, x, dim, positions) =>
    replaceAxis(index, dim, positions.data[index.at(dim)]),
  ),
  ones_like: (shape) => tabulateElements(shape, () => 1),
  permute: createReindexing((index, x, dims) =>
    dims.reduce((source, dim, axis) => replaceAxis(source, dim, index[axis]), index),
  ),
  select: createReindexing((index, x, dim, position) => {
    const axis = wrapIndex(dim, x.shape.length);
    return [...index.slice(0, axis), wrapIndex(position, x.shape[axis]), ...index.slice(axis)];
  }),
  slice: createReindexing((index, x, dim, start, end, step) =>
    replaceAxis(index, dim, Math.max(wrapIndex(start ?? 0, x.shape.at(dim)), 0) + step * index.at(dim)),
  ),
  stack: concatenateTensors,
  t: createReindexing((index) => [...index].reverse()),
  transpose: createReindexing((index, x, first, second) =>
    replaceAxis(replaceAxis(index, first, index.at(second)), second, index.at(first)),
  ),
  zeros_like: (shape) => tabulateElements(shape, () => 0),
};

function decodeConstant({ shape, dtype, base64 }) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length).map((_, offset) => text.charCodeAt(offset));
  return { shape, data: new Float64Array(new ARRAY_TYPES[dtype](bytes.buffer)) };
}

function resolveArgument(argument, tensors) {
  if (Array.isArray(argument)) return argument.map((item) => resolveArgument(item, tensors));
  if (argument === null || typeof argument !== "object") return argument;
  return "node" in argument ? tensors[argument.node] : Number(argument.number);
}

// Returns a function from the values of one row to the data of each output.
function compileGraph({ nodes, outputs }) {
  const constants = nodes.map((node) => ("base64" in node ? decodeConstant(node) : null));
  return (row) => {
    const tensors = [...constants];
    tensors[0] = { shape: nodes[0].shape, data: Float64Array.from(row) };
    nodes.forEach(({ operator, shape, dtype, arguments: parameters }, index) => {
      if (!operator) return;
      const data = OPERATORS[operator](shape, ...resolveArgument(parameters, tensors));
      tensors[index] = { shape, data: dtype in CASTS ? data.map(CASTS[dtype]) : data };
    });
    return outputs.map((index) => tensors[index].data);
  };
}
