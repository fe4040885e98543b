package cpu

import (
	"cmp"
	"math"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/kernel"
)

// partHeads is the most key heads in a task of a prepareJob.
const partHeads = 4

// deltaWeights is a layer's [attention.Weights].
type deltaWeights struct {
	// taps has a row for each token that the convolution reads, and a column per channel.
	taps kernel.Matrix
	// rates holds the exponentials of ALog.
	rates  []float64
	dtBias []float32
}

func (b *deltaBackend) NewWeights(src attention.DeltaWeights) (attention.Weights, error) {
	w := &deltaWeights{taps: dense(transpose(src.Conv), src.Conv.Cols, src.Conv.Rows), dtBias: src.DTBias.Float32s()}
	for _, aLog := range src.ALog.Float32s() {
		w.rates = append(w.rates, math.Exp(float64(aLog)))
	}
	return w, nil
}

// preparer holds what the recurrence reads of a pass.
type preparer struct {
	// records has a matrix for each key head, with a row per token. That holds the query
	// and the key, then the value heads that read them, each padded to whole panels, and
	// then the two gates of each of those.
	records []kernel.Matrix
	// mixed has a row for each worker, for a part's queries, keys or values.
	mixed kernel.Matrix
	// These are constant. The scales turn an RMSNorm into a division by the length,
	// and for a query also by the square root of its size.
	ones, queryScale, keyScale []float32
}

func (b *deltaBackend) allocateRecords() error {
	size, widest := b.spec.KeySize, partHeads*max(b.spec.KeySize, b.group*b.spec.ValueSize)
	b.ones = slices.Repeat([]float32{1}, widest)
	b.queryScale = slices.Repeat([]float32{1 / float32(size)}, size)
	b.keyScale = slices.Repeat([]float32{float32(1 / math.Sqrt(float64(size)))}, size)
	var errs [2]error
	b.records, errs[0] = b.dev.newMatrices(b.spec.KeyHeads, deltaPassTokens, wholePanels(b.gatesAt(b.group)))
	b.mixed, errs[1] = b.dev.newMatrix(b.dev.pool.Threads(), wholePanels(widest))
	return cmp.Or(errs[:]...)
}

// valueAt and gatesAt return places in a record, for value head i of its group.
func (b *deltaBackend) valueAt(i int) int { return 2*b.spec.KeySize + i*b.panels*kernel.PanelCols }
func (b *deltaBackend) gatesAt(i int) int { return b.valueAt(b.group) + 2*i }

// tokens returns a value head's operands, from a token of the pass and a column on.
func (b *deltaBackend) tokens(from, head, col int) kernel.DeltaTokens {
	records, size, i := b.records[head/b.group].Slice(from-b.from, b.to-b.from), b.spec.KeySize, head%b.group
	return kernel.DeltaTokens{
		Query: records.Columns(0, size), Key: records.Columns(size, 2*size),
		Value: records.Columns(b.valueAt(i)+col, b.valueAt(i+1)), Gates: records.Columns(b.gatesAt(i), b.gatesAt(i+1)),
	}
}

// parts counts the tasks that prepare one token.
func (b *deltaBackend) parts() int { return ceilDiv(b.spec.KeyHeads, partHeads) }

// prepareJob fills the records of a pass. Neighbouring tasks have the same heads, so
// their taps and earlier inputs are still in the cache.
type prepareJob deltaBackend

func (j *prepareJob) Do(worker, task int) {
	b, s := (*deltaBackend)(j), &j.spec
	row, first := task%(b.to-b.from), task/(b.to-b.from)*partHeads
	token, records := b.from+row, b.records[first:min(first+partHeads, s.KeyHeads)]
	for i, scale := range [...][]float32{b.queryScale, b.keyScale} {
		mixed := b.convolve(worker, token, (i*s.KeyHeads+first)*s.KeySize, len(records)*s.KeySize)
		for h, r := range records {
			b.dev.kernels.RMSNorm(r.Row(row)[i*s.KeySize:], mixed[h*s.KeySize:][:s.KeySize], scale, 1e-6/float32(s.KeySize))
		}
	}
	first *= b.group
	mixed := b.convolve(worker, token, 2*s.KeyHeads*s.KeySize+first*s.ValueSize, len(records)*b.group*s.ValueSize)
	for h := range len(records) * b.group {
		record := records[h/b.group].Row(row)
		copy(record[b.valueAt(h%b.group):], mixed[h*s.ValueSize:][:s.ValueSize])
		gates := record[b.gatesAt(h%b.group):]
		gates[0], gates[1] = b.weights.decay(first+h, b.a.Row(token)[first+h]), sigmoid(b.b.Row(token)[first+h])
	}
}

// convolve returns n of a token's channels from col on, mixed and put through SiLU.
func (b *deltaBackend) convolve(worker, token, col, n int) []float32 {
	mixed, taps := b.mixed.Row(worker)[:n], b.weights.taps
	clear(mixed)
	for i := range taps.Rows {
		b.dev.kernels.MulAdd(mixed, b.input(int(b.requestOf[token]), token+1-taps.Rows+i)[col:][:n], taps.Row(i)[col:])
	}
	b.dev.kernels.SwiGLU(mixed, mixed, b.ones)
	return mixed
}

// decay returns the share of a head's state that a token keeps.
func (w *deltaWeights) decay(head int, a float32) float32 {
	x := float64(a) + float64(w.dtBias[head])
	share := math.Exp(-w.rates[head] * (max(x, 0) + math.Log1p(math.Exp(-math.Abs(x)))))
	if share < 0x1p-64 {
		return 0 // Some processors multiply a subnormal number a hundred times more slowly.
	}
	return float32(share)
}
