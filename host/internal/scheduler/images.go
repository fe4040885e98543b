package scheduler

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// maxStepPixels is how many pixels a step may give the vision tower before it takes no
// further image. While other sequences decode, one image is enough to close it.
const maxStepPixels = 1 << 22

// Pixels returns the size of the images that the latest step gives the vision tower.
func (s *Scheduler) Pixels() int { return s.pixels }

func (s *Scheduler) hasRoomForImage(pixels int) bool {
	return pixels == 0 || pixels < maxStepPixels && !s.pacer.isPacing() || !s.cfg.ChunkedPrefill
}

// endBeforeImage returns where a chunk must end so that the step has room for its images.
// One that its first token is in always joins, so that every sequence advances.
func (s *Scheduler) endBeforeImage(seq *sequence, end int) int {
	pixels := s.pixels
	for _, image := range seq.Images[seq.encoded:] {
		switch {
		case image.End() <= seq.computed:
		case image.Start >= end:
			return end
		case image.Start > seq.computed && !s.hasRoomForImage(pixels):
			return image.Start
		default:
			pixels += image.Width * image.Height
		}
	}
	return end
}

// beginImages adds to the step, with their pixels, those that a chunk is the first to reach.
func (s *Scheduler) beginImages(seq *sequence, end int) {
	for ; seq.encoded < len(seq.Images) && seq.Images[seq.encoded].Start < end; seq.encoded++ {
		if image := &seq.Images[seq.encoded]; image.End() > seq.computed {
			s.pixels += image.Width * image.Height
			if sent := &s.step.Controls.Pixels; !slices.ContainsFunc(*sent, func(p plugin.Pixels) bool { return p.Hash == image.Hash }) {
				*sent = append(*sent, plugin.Pixels{Hash: image.Hash, RGB: image.RGB})
			}
		}
	}
}
