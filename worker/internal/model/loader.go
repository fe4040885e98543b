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

	labels map[string]checkpoint.Label
	place  device.Place
	shares

	used         map[string]bool
	elements     map[plugin.DType]int64
	int8Elements int64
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
		file: file, dev: dev, labels: s.labels, place: place, shares: s.sharesAt(place),
		used: map[string]bool{}, elements: map[plugin.DType]int64{},
	}
}

// has reports whether the checkpoint holds the named layer's weight.
func (l *loader) has(layer string) bool { return l.holds(layer + ".weight") }

func (l *loader) holds(tensor string) bool {
	_, ok := l.file.Tensor(tensor)
	return ok
}

// skip lets the named layer's weight go unused.
func (l *loader) skip(layer string) { l.used[layer+".weight"] = true }

func (l *loader) norm(layer string, size int) (n norm) {
	weight := l.take(layer+".weight", size)
	l.handOver(layer, func() (err error) {
		n.weight, err = l.dev.Upload(weight)
		return err
	})
	n.bias = l.normBias(layer, size)
	return n
}

// vocabulary loads an embedding or a head.
func (l *loader) vocabulary(spec device.LinearSpec, layer string, hidden int) device.Linear {
	if l.place.Size == 1 {
		return l.linear(spec, whole(hidden), false, part{layer, l.vocab})
	}
	if spec.Embedding {
		spec.Vocab = device.VocabShard{First: l.vocab.first, Total: l.vocab.total}
	}
	return byVocab{l.linear(spec, whole(hidden), false, part{layer, l.vocab})}
}

// linear loads some columns of a layer, whose parts complete spec.
func (l *loader) linear(spec device.LinearSpec, cols span, bias bool, parts ...part) (w device.Linear) {
	for _, p := range parts {
		spec.Parts = append(spec.Parts, l.part(p, cols, bias))
	}
	quantized := slices.ContainsFunc(spec.Parts, func(p device.LinearPart) bool { return p.Int8 != nil })
	if quantized && l.err == nil {
		l.err = checkInt8(spec)
	}
	l.handOver(parts[0].name, func() (err error) {
		if quantized {
			w, err = l.dev.(device.W8A8).NewInt8Linear(spec)
		} else {
			unifyTypes(spec.Parts)
			w, err = l.dev.NewLinear(spec)
		}
		return err
	})
	if !cols.isWhole() {
		return summed{w}
	}
	return w
}

func (l *loader) part(p part, cols span, bias bool) device.LinearPart {
	loaded := device.LinearPart{Name: p.name, Int8: l.int8Weight(p, cols)}
	if loaded.Int8 == nil {
		loaded.Weight = l.matrix(p, cols)
	}
	// A quantizer that shifts a layer's input gives it a bias, whatever config.json says.
	bias = bias || l.labels != nil && l.holds(p.name+".bias") && p.name != embeddingLayer
	if bias && l.labels[p.name+".weight"] != checkpoint.StaticW8A8 {
		loaded.Bias = l.bias(p, cols)
	}
	return loaded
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

// tensor finds a tensor that the model needs, unless there has been an error.
func (l *loader) tensor(name string) (t checkpoint.Tensor, ok bool) {
	if l.err != nil {
		return t, false
	}
	if t, ok = l.file.Tensor(name); !ok {
		l.err = fmt.Errorf("%s: tensor %q is missing, and %s calls for it", l.file.Path, name, l.descriptions())
		return t, false
	}
	l.used[name], l.held = true, append(l.held, t)
	return t, true
}

func (l *loader) descriptions() string {
	if l.labels != nil {
		return checkpoint.ConfigFile + " with " + checkpoint.DescriptionFile
	}
	return checkpoint.ConfigFile
}

func (l *loader) take(name string, shape ...int) (a device.Array) {
	if t, ok := l.tensor(name); ok {
		a, l.err = t.Array(shape...)
		l.elements[a.DType] += int64(a.Rows) * int64(a.Cols)
	}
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
			return fmt.Errorf("%s: tensor %q has no place in the model that %s describes", t.Path(), name, l.descriptions())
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
