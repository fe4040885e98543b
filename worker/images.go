package worker

import (
	"fmt"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/batch"
	"github.com/belay-engine/belay/worker/internal/program"
)

// encodeImages runs the tower on the images that the step begins, and lists the rows that
// images fill. A request keeps an image's features until its chunks have passed it.
func (r *runner) encodeImages() error {
	var encoded map[program.Image][][]float32
	for i, req := range r.states.batch.Rows() {
		from, to := req.NumComputed, req.NumComputed+req.NumScheduled
		for j := range req.Images {
			image := &req.Images[j]
			first, end := max(from, image.Start), min(to, image.End)
			if first >= end {
				image.Features = nil
				continue
			}
			if image.Features == nil {
				if encoded == nil {
					encoded = map[program.Image][][]float32{}
				}
				if err := r.encodeImage(image, encoded); err != nil {
					return fmt.Errorf("an image of %d by %d pixels: %w", image.Width, image.Height, err)
				}
			}
			row := int(r.inputs.Attention.QueryStartLoc[i]) + first - from
			r.forward.images = append(r.forward.images, program.ImageRows{Row: row, Rows: end - first, First: first - image.Start, Features: image.Features})
			if end == image.End {
				image.Features = nil
			}
		}
	}
	return nil
}

func (r *runner) encodeImage(image *batch.Image, encoded map[program.Image][][]float32) (err error) {
	if encoded[image.Image] == nil {
		encoded[image.Image], err = r.model.Tower().Encode(&image.Image, r.stageCount)
		r.output.imagesEncoded++
	}
	image.Features = encoded[image.Image]
	return err
}

// stageCount returns an index tensor that counts from 0 to n-1.
func (r *runner) stageCount(n int) device.Tensor {
	indices := r.parts.indices.reset()
	for i := range int32(n) {
		indices = append(indices, i)
	}
	return r.parts.indices.stage(indices).Positions
}

// stageRotary returns each token's row of an M-RoPE table. An image takes as many positions
// as its longer side has tokens, so the text after it is ahead of its place in the request.
// An image's own tokens get rows past the context, which the model fills from their coordinates.
func (r *runner) stageRotary() device.Tensor {
	step, side := &r.inputs.Attention, r.shape.ImageTokenSide
	positions := append(r.parts.indices.reset(), step.Positions...)
	r.forward.coordinates = r.forward.coordinates[:0]
	for i, req := range r.states.batch.Rows() {
		images, shift := req.Images, 0
		for row := step.QueryStartLoc[i]; row < step.QueryStartLoc[i+1] && len(req.Images) > 0; row++ {
			at := int(positions[row])
			for ; len(images) > 0 && images[0].End <= at; images = images[1:] {
				shift += max(images[0].Width, images[0].Height)/side - (images[0].End - images[0].Start)
			}
			if len(images) == 0 || at < images[0].Start {
				positions[row] = int32(at + shift)
				continue
			}
			corner, token, width := images[0].Start+shift, at-images[0].Start, images[0].Width/side
			positions[row] = int32(r.cfg.MaxModelLen + len(r.forward.coordinates))
			r.forward.coordinates = append(r.forward.coordinates, [3]int32{int32(corner), int32(corner + token/width), int32(corner + token%width)})
		}
	}
	return r.parts.indices.stage(positions).Positions
}
