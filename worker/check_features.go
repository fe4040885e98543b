package worker

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/internal/batch"
	"github.com/belay-engine/belay/worker/internal/sampler"
)

// checkPooling checks the parts of a new request that depend on what the engine returns.
func (b *bounds) checkPooling(n *plugin.NewRequest) error {
	switch {
	case b.pools && (len(n.Output) > 0 || n.Sampling.PromptLogprobs):
		return errors.New("it has output or wants prompt logprobs, but the worker pools")
	case b.isEncoder && (n.NumComputed > 0 || n.NumScheduled != len(n.Prompt)):
		return fmt.Errorf("%d of its %d tokens are scheduled, but an encoder takes a prompt whole", n.NumScheduled, len(n.Prompt))
	case b.needsLabels != (len(n.Labels) > 0):
		return fmt.Errorf("it has %d labels, but only a language model that classifies takes any, and it needs some", len(n.Labels))
	case len(n.TokenTypes) > 0 && len(n.TokenTypes) != len(n.Prompt):
		return fmt.Errorf("it has %d token types for %d tokens", len(n.TokenTypes), len(n.Prompt))
	case slices.ContainsFunc(n.TokenTypes, func(t int32) bool { return t < 0 || int(t) >= b.tokenTypes }):
		return fmt.Errorf("it has a token type outside the model's %d", b.tokenTypes)
	}
	return sampler.CheckTokens("the labels", n.Labels, b.vocabSize)
}

func (b *bounds) checkImages(n *plugin.NewRequest) error {
	end, side := 0, b.imageTokenSide
	unusable := func(v float32) bool { return !(math.Abs(float64(v)) <= math.MaxFloat32) }
	for i, image := range n.Images {
		switch w, h := image.Width, image.Height; {
		case side == 0:
			return errors.New("it has an image, but the worker has no vision tower")
		case min(w, h) < 1 || w > b.maxImagePixels/h || w%side != 0 || h%side != 0:
			return fmt.Errorf("image %d is %d by %d, but needs sides that are multiples of %d, and at most %d pixels", i, w, h, side, b.maxImagePixels)
		case image.Len != w/side*(h/side):
			return fmt.Errorf("image %d has %d tokens, but %d by %d pixels make %d", i, image.Len, w, h, w/side*(h/side))
		case image.Start < end || image.Start > len(n.Prompt)-image.Len:
			return fmt.Errorf("image %d has %d tokens from position %d, but must lie within positions %d to %d", i, image.Len, image.Start, end, len(n.Prompt)-1)
		case slices.ContainsFunc(append(image.Mean[:], image.Std[:]...), unusable) || slices.Contains(image.Std[:], 0):
			return fmt.Errorf("image %d has the mean %v and the std %v", i, image.Mean, image.Std)
		}
		end = image.End()
	}
	return nil
}

// checkPixels comes after the step's requests have been checked.
func (s *states) checkPixels(step *plugin.Step) error {
	check := func(id plugin.RequestID, image *plugin.Image, w plugin.Work) error {
		if image.Start >= w.NumComputed+w.NumScheduled || image.End() <= w.NumComputed {
			return nil
		}
		if got, want := len(findPixels(step.Controls.Pixels, image.Hash)), 3*image.Width*image.Height; got != want {
			return fmt.Errorf("request %d: the step begins its image at position %d, and has %d bytes of pixels for it, not %d", id, image.Start, got, want)
		}
		return nil
	}
	var err error
	for i := range step.New {
		for n, j := &step.New[i], 0; j < len(n.Images) && err == nil; j++ {
			err = check(n.ID, &n.Images[j], n.Work)
		}
	}
	for i := range step.Cached {
		c := &step.Cached[i]
		for images, j := s.requests[c.ID].Images, 0; j < len(images) && err == nil; j++ {
			if images[j].Features == nil {
				err = check(c.ID, &images[j].Image, c.Work)
			}
		}
	}
	return err
}

// findAdapter returns an adapter as the step's controls leave it, or nil.
func (s *states) findAdapter(id plugin.AdapterID, step *plugin.Step, loading []*batch.Adapter) *batch.Adapter {
	if i := slices.IndexFunc(loading, func(a *batch.Adapter) bool { return a.ID == id }); i >= 0 {
		return loading[i]
	}
	if slices.Contains(step.Controls.UnloadAdapters, id) {
		return nil
	}
	return s.adapters[id]
}

// checkAdapters comes after the step's requests have been checked.
func (s *states) checkAdapters(step *plugin.Step, loading []*batch.Adapter) error {
	for i, a := range loading {
		if a.ID == 0 || s.findAdapter(a.ID, step, loading[:i]) != nil {
			return fmt.Errorf("it loads an adapter under the id %d, which is taken", a.ID)
		}
	}
	used := s.usedAdapters[:0]
	use := func(a *batch.Adapter) {
		if a != nil && !slices.Contains(used, a.Serial) {
			used = append(used, a.Serial)
		}
	}
	for i := range step.New {
		n := &step.New[i]
		a := s.findAdapter(n.Adapter, step, loading)
		if use(a); a == nil && n.Adapter != 0 {
			return fmt.Errorf("new request %d: its adapter %d is not loaded", n.ID, n.Adapter)
		}
	}
	for i := range step.Cached {
		use(s.requests[step.Cached[i].ID].Adapter)
	}
	if s.usedAdapters = used; len(used) > s.bounds.maxLoRAs {
		return fmt.Errorf("it has %d adapters, but --max-loras is %d", len(used), s.bounds.maxLoRAs)
	}
	return nil
}
