package model

import (
	"fmt"
	"slices"
	"strings"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// loader checks a checkpoint's tensors and hands them to a device. Without a
// device it only checks. After its first error it does nothing, so a caller
// asks once, with finish.
type loader struct {
	file *checkpoint.Weights
	dev  device.Allocator
	err  error

	place device.Place
	shares

	used     map[string]bool
	elements map[plugin.DType]int64
	// held lists the tensors taken since the last hand-over.
	held []checkpoint.Tensor
}

// part is one matrix of a linear layer.
type part struct {
	name string
	rows span
}

func (s *Spec) newLoader(file *checkpoint.Weights, dev device.Allocator) *loader {
	place := device.Place{Size: 1}
	if rank, ok := dev.(device.Rank); ok && rank.Place().Size > 1 {
		place = rank.Place()
	}
	return &loader{
		file: file, dev: dev, place: place, shares: s.sharesAt(place),
		used: map[string]bool{}, elements: map[plugin.DType]int64{},
	}
}

// has reports whether the checkpoint holds the named layer's weight.
func (l *loader) has(layer string) bool {
	_, ok := l.file.Tensor(layer + ".weight")
	return ok
}

// skip lets the named layer's weight go unused.
func (l *loader) skip(layer string) { l.used[layer+".weight"] = true }

// norm loads the weight of a norm.
func (l *loader) norm(layer string, size int) (t device.Tensor) {
	weight := l.take(layer+".weight", size)
	l.handOver(layer, func() (err error) {
		t, err = l.dev.Upload(weight)
		return err
	})
	return t
}

// vocabulary loads an embedding or a head.
func (l *loader) vocabulary(layer string, hidden int, embedding bool) device.Linear {
	spec := device.LinearSpec{Embedding: embedding}
	if l.place.Size == 1 {
		return l.linear(spec, whole(hidden), false, part{layer, l.vocab})
	}
	if embedding {
		spec.Vocab = device.VocabShard{First: l.vocab.first, Total: l.vocab.total}
	}
	return byVocab{l.linear(spec, whole(hidden), false, part{layer, l.vocab})}
}

// linear loads some columns of a layer, whose parts complete spec.
func (l *loader) linear(spec device.LinearSpec, cols span, bias bool, parts ...part) (w device.Linear) {
	for _, p := range parts {
		loaded := device.LinearPart{Name: p.name, Weight: l.matrix(p, cols)}
		if bias {
			loaded.Bias = l.bias(p, cols)
		}
		spec.Parts = append(spec.Parts, loaded)
	}
	l.handOver(parts[0].name, func() (err error) {
		unifyTypes(spec.Parts)
		w, err = l.dev.NewLinear(spec)
		return err
	})
	if !cols.isWhole() {
		return summed{w}
	}
	return w
}

func (l *loader) matrix(p part, cols span) device.Array {
	a := l.take(p.name+".weight", p.rows.total, cols.total)
	if l.err == nil {
		a.Rows, a.Cols, a.Data = p.rows.count, cols.count, cut(a.Data, a.DType.Size(), p.rows, cols)
	}
	return a
}

// bias goes with a layer's first column, so that a sum over the ranks has it once.
func (l *loader) bias(p part, cols span) device.Array {
	a := l.take(p.name+".bias", p.rows.total)
	if l.err != nil || cols.first > 0 {
		return device.Array{}
	}
	a.Cols, a.Data = p.rows.count, cut(a.Data, a.DType.Size(), p.rows, whole(1))
	return a
}

// unifyTypes widens weights of differing types to float32, which holds them all
// exactly, so that a device can pack them as one matrix.
func unifyTypes(parts []device.LinearPart) {
	if slices.ContainsFunc(parts, func(p device.LinearPart) bool { return p.Weight.DType != parts[0].Weight.DType }) {
		for i := range parts {
			parts[i].Weight = parts[i].Weight.As(plugin.Float32)
		}
	}
}

// buffer allocates a tensor for activations.
func (l *loader) buffer(rows, cols int) (t device.Tensor) {
	l.handOver(fmt.Sprintf("a buffer of %d by %d activations", rows, cols), func() (err error) {
		t, err = l.dev.NewTensor(rows, cols)
		return err
	})
	return t
}

func (l *loader) take(name string, shape ...int) (a device.Array) {
	if l.err != nil {
		return a
	}
	t, ok := l.file.Tensor(name)
	if !ok {
		l.err = fmt.Errorf("%s: tensor %q is missing, and %s calls for it", l.file.Path, name, checkpoint.ConfigFile)
		return a
	}
	a, l.err = t.Array(shape...)
	l.used[name] = true
	l.elements[a.DType] += int64(a.Rows) * int64(a.Cols)
	l.held = append(l.held, t)
	return a
}

// handOver calls the device, then releases the tensors that it copied, so that
// the checkpoint is never in memory twice.
func (l *loader) handOver(what string, call func() error) {
	held := l.held
	l.held = nil
	if l.err != nil || l.dev == nil {
		return
	}
	if err := call(); err != nil {
		l.err = fmt.Errorf("loading %s: %w", what, err)
	}
	for _, t := range held {
		t.Release()
	}
}

// finish returns the first error. A tensor left over is one: it belongs to
// mathematics that the model lacks.
func (l *loader) finish() error {
	if l.err != nil {
		return l.err
	}
	for _, name := range l.file.Names() {
		if !l.used[name] && !isRoPECache(name) {
			t, _ := l.file.Tensor(name)
			return fmt.Errorf("%s: tensor %q has no place in the model that %s describes", t.Path(), name, checkpoint.ConfigFile)
		}
	}
	return nil
}

// isRoPECache recognises what older checkpoints store although config.json
// determines it.
func isRoPECache(name string) bool {
	_, buffer, _ := strings.Cut(name, ".rotary_emb.")
	return buffer == "inv_freq" || buffer == "cos_cached" || buffer == "sin_cached"
}

// census returns the type of most elements taken, and the count of them all.
func (l *loader) census() (commonest plugin.DType, total int64) {
	for _, dtype := range []plugin.DType{plugin.Float32, plugin.BFloat16, plugin.Float16} {
		total += l.elements[dtype]
		if l.elements[dtype] > l.elements[commonest] {
			commonest = dtype
		}
	}
	return commonest, total
}
