package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/media"
	"github.com/belay-engine/belay/plugin"
)

// picture is an image of a prompt. It is decoded only once the prompt is known to fit.
type picture struct {
	plan *media.Plan
	// number counts the prompt's images from 1.
	number int
	// counted is the memory of its file on the request's account.
	counted int64
	// starts has the position of each tile's run, once the prompt has been tokenized.
	starts []int
}

// images returns the images of a prompt, in order.
func images(prompt Prompt) (list []*Image) {
	c, _ := prompt.(Chat)
	for _, m := range c.Messages {
		for _, part := range m.Parts {
			if part.Image != nil {
				list = append(list, part.Image)
			}
		}
	}
	return list
}

// imageError blames the request for a failure, unless that is its context's or the budget's.
func imageError(ctx context.Context, number int, err error) error {
	if err == nil || ctx.Err() != nil || errors.Is(err, budget.ErrFull) || errors.Is(err, budget.ErrTooLarge) {
		return cmp.Or(ctx.Err(), err)
	}
	return badRequest("messages", "image %d cannot be used: %v", number, err)
}

// open gets a prompt's images, and reads their headers. It may wait for other servers,
// so the caller must not have a turn.
func (v *vision) open(ctx context.Context, prompt Prompt) ([]picture, error) {
	const atOnce = 4
	list := images(prompt)
	switch {
	case len(list) == 0:
		return nil, nil
	case v.refusal != nil:
		return nil, badRequest("messages", "this server takes no images: %v", v.refusal)
	case len(list) > v.limit:
		return nil, badRequest("messages", "the prompt has %d images, but --limit-mm-per-prompt allows at most %d", len(list), v.limit)
	}
	pictures := make([]picture, len(list))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for i, image := range list {
		group.Go(func() error {
			pictures[i].number = i + 1
			return imageError(ctx, i+1, v.openOne(ctx, image, &pictures[i]))
		})
	}
	return pictures, group.Wait()
}

func (v *vision) openOne(ctx context.Context, image *Image, p *picture) (err error) {
	data := image.Data
	if image.URL != "" {
		if len(data) > 0 {
			return errors.New("it has both Data and a URL")
		}
		if data, err = v.loader.Read(ctx, image.URL); err != nil {
			return err
		}
		p.counted = int64(len(data))
	}
	// Finding a header means passing over the file, which is far quicker than over a text.
	turn, err := budget.FromContext(ctx).Turn(ctx, budget.TextCost(len(data)/64))
	if err != nil {
		return err
	}
	defer turn.End()
	file, err := media.Open(data)
	if err == nil {
		p.plan, err = v.processor.Plan(file)
	}
	return err
}

// imageTokens returns the length of all the pictures' runs.
func imageTokens(pictures []picture) (n int) {
	for _, p := range pictures {
		n += p.plan.TileCount() * p.plan.TileTokens()
	}
	return n
}

// expand replaces each placeholder in a chat's tokens with its picture's tokens, and
// notes where the runs start.
func (e encoding) expand(tokens []int32) ([]int32, error) {
	if len(e.pictures) == 0 {
		return tokens, nil
	}
	spelling := e.pictures[0].plan.Placeholder()
	placeholder, _ := e.tokenizer.TokenID(spelling) // It was checked at the start.
	found := 0
	for _, token := range tokens {
		if token == placeholder {
			found++
		}
	}
	if found != len(e.pictures) {
		return nil, badRequest("messages", "the chat has %d images, but its text has the placeholder %s %d times. "+
			"The chat template must write one for each image, and may not do so in messages of every role", len(e.pictures), spelling, found)
	}
	expanded, pictures := make([]int32, 0, len(tokens)+imageTokens(e.pictures)), e.pictures
	for _, token := range tokens {
		if token != placeholder {
			expanded = append(expanded, token)
			continue
		}
		p := &pictures[0]
		pictures = pictures[1:]
		// This text begins and ends with special tokens, so it cannot merge with its neighbours.
		for _, token := range e.tokenizer.Encode(p.plan.Text(), false) {
			if token != placeholder {
				expanded = append(expanded, token)
				continue
			}
			p.starts = append(p.starts, len(expanded))
			expanded = append(expanded, slices.Repeat([]int32{placeholder}, p.plan.TileTokens())...)
		}
	}
	return expanded, nil
}

// keepPictures returns the pictures of the tokens from first up to end, at their places
// among those. A picture cannot be kept in part.
func keepPictures(pictures []picture, first, end int) (kept []picture, err error) {
	for _, p := range pictures {
		switch from, to := p.starts[0], p.starts[len(p.starts)-1]+p.plan.TileTokens(); {
		case to <= first || from >= end:
		case from < first || to > end:
			return nil, badRequest("truncate_prompt_tokens", "truncate_prompt_tokens would cut through image %d, which is tokens %d to %d of the prompt", p.number, from, to-1)
		default:
			for i := range p.starts {
				p.starts[i] -= first
			}
			kept = append(kept, p)
		}
	}
	return kept, nil
}

// decodePictures returns the pictures' tiles, which stay counted on the account in
// place of their files. The caller must not have a turn.
func decodePictures(ctx context.Context, pictures []picture) (tiles []plugin.Image, err error) {
	account := budget.FromContext(ctx)
	for _, p := range pictures {
		if err := account.Hold(p.plan.Bytes(), fmt.Sprintf("the pixels of image %d", p.number)); err != nil {
			return nil, err
		}
	}
	for i, p := range pictures {
		own, err := p.plan.Tiles(ctx)
		if err != nil {
			return nil, imageError(ctx, p.number, err)
		}
		for j := range own {
			own[j].Start = p.starts[j]
		}
		tiles, pictures[i].plan = append(tiles, own...), nil
		account.Release(p.counted)
	}
	return tiles, nil
}
