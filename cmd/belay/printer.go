package main

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/progress"
)

// printer writes the results of generate: one prompt's text as it comes, or
// whole results in the order of the prompts.
type printer struct {
	out      io.Writer
	prompts  []string
	json     bool
	outputs  []host.Output
	printed  int
	progress *progress.Bar // nil for a single prompt
}

// resultLine is the form of --json.
type resultLine struct {
	Prompt         string            `json:"prompt"`
	PromptTokenIDs []int32           `json:"prompt_token_ids"`
	Text           string            `json:"text"`
	TokenIDs       []int32           `json:"token_ids"`
	FinishReason   host.FinishReason `json:"finish_reason"`
}

func newPrinter(con console, prompts []string, asJSON bool) *printer {
	p := &printer{out: con.out, prompts: prompts, json: asJSON, outputs: make([]host.Output, len(prompts))}
	if len(prompts) > 1 {
		p.progress = progress.Start(con.err, "prompts", len(prompts))
		p.out = p.progress.Above(con.out)
	}
	return p
}

func (p *printer) streaming() bool { return len(p.prompts) == 1 && !p.json }

func (p *printer) add(piece host.Output) error {
	p.outputs[piece.Index].Append(piece)
	if p.streaming() {
		_, err := io.WriteString(p.out, piece.Text)
		return err
	}
	if piece.FinishReason != "" && p.progress != nil {
		p.progress.Increment()
	}
	for ; p.printed < len(p.outputs) && p.outputs[p.printed].FinishReason != ""; p.printed++ {
		if err := p.print(p.prompts[p.printed], p.outputs[p.printed]); err != nil {
			return err
		}
	}
	return nil
}

func (p *printer) print(prompt string, out host.Output) error {
	if !p.json {
		_, err := fmt.Fprintf(p.out, "> %s\n%s\n\n", prompt, out.Text)
		return err
	}
	encoder := json.NewEncoder(p.out)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(resultLine{prompt, out.PromptTokens, out.Text, append([]int32{}, out.Tokens...), out.FinishReason})
}

// close leaves the cursor at the start of a line.
func (p *printer) close() {
	if p.progress != nil {
		p.progress.Stop()
	}
	if p.streaming() {
		_, _ = io.WriteString(p.out, "\n") // The text's own write has reported any error.
	}
}

// failure returns the error of the first prompt that failed.
func (p *printer) failure() error {
	for i, out := range p.outputs {
		if out.Err != nil {
			return fmt.Errorf("prompt %d: %w", i+1, out.Err)
		}
	}
	return nil
}
