package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/textfile"
)

// defaultMaxTokens keeps a base model, which rarely stops, from filling its context.
const defaultMaxTokens = 256

type generateCmd struct {
	Model  string     `arg:"" optional:"" help:"A checkpoint's folder, GGUF file or hub name (default: ${default_model})."`
	Prompt promptList `required:"" short:"p" nargs:"+" repeatable:"" placeholder:"TEXT..." help:"One or more prompts; may be repeated."`
	Chat   bool       `help:"Send each prompt as a user's message, through the chat template."`
	System string     `placeholder:"TEXT" help:"System message; implies --chat."`
	Image  []string   `sep:"none" placeholder:"FILE" help:"Image to put before each prompt: a file or a URL. It may be repeated, and implies --chat."`
	JSON   bool       `name:"json" help:"Print a JSON line per prompt."`

	JSONSchema string `name:"json-schema" placeholder:"FILE" help:"Generate only JSON that this schema accepts."`

	Sampling samplingFlags `embed:"" group:"Sampling:"`
	Engine   engineFlags   `embed:"" group:"Engine:"`
	Log      logFlags      `embed:""`
}

// promptList takes every word after --prompt, up to the next flag.
type promptList struct {
	texts []string
	// trailing says that the last text was not the first after its flag.
	trailing bool
}

func (p *promptList) Decode(ctx *kong.DecodeContext) error {
	first := ctx.Scan.Pop()
	if first.IsEOL() {
		return errors.New("expected a prompt")
	}
	p.texts, p.trailing = append(p.texts, first.String()), false
	for !ctx.Scan.Peek().IsEOL() && !strings.HasPrefix(ctx.Scan.Peek().String(), "--") {
		p.texts, p.trailing = append(p.texts, ctx.Scan.Pop().String()), true
	}
	return nil
}

// modelAndPrompts tells the model from the prompts. In `--prompt TEXT MODEL` it
// follows them, and is known by being a checkpoint's folder, a path or a hub name.
func (c *generateCmd) modelAndPrompts() (string, []string) {
	prompts := c.Prompt.texts
	if last := prompts[len(prompts)-1]; c.Model == "" && c.Prompt.trailing {
		_, err := os.Stat(filepath.Join(last, "config.json"))
		if err == nil && last != "" || regexp.MustCompile(`^[\w.~-]*(/[\w.-]*)+$`).MatchString(last) {
			return last, prompts[:len(prompts)-1]
		}
	}
	return cmp.Or(c.Model, defaultModel), prompts
}

func (c *generateCmd) Run(con console) (err error) {
	ctx, stop := untilSignal()
	defer stop()
	model, prompts := c.modelAndPrompts()
	cfg, err := c.Engine.config(model, c.Log.logger(con.err), con)
	if err != nil {
		return err
	}
	params, err := c.params()
	if err != nil {
		return err
	}
	images, err := c.images()
	if err != nil {
		return err
	}
	engine, err := c.Sampling.startEngine(ctx, cfg)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, engine.Close()) }()

	requests, err := c.requests(ctx, engine, prompts, images, params)
	if err != nil {
		return err
	}
	meter := startMeter(engine.Info())
	stream, err := engine.Stream(ctx, requests...)
	if err != nil {
		return err
	}
	defer stream.Close()

	printer := newPrinter(con, prompts, c.JSON)
	err = drain(stream, func(piece host.Output) error {
		meter.add(piece)
		return printer.add(piece)
	})
	printer.close()
	if err != nil {
		return err
	}
	con.note("%s", meter)
	return cmp.Or(printer.failure(), c.checkWhole(printer.outputs))
}

// checkWhole keeps a script from taking the start of a JSON text for a result.
func (c *generateCmd) checkWhole(outputs []host.Output) error {
	for i, out := range outputs {
		if c.JSONSchema != "" && out.FinishReason == host.FinishLength {
			return fmt.Errorf("prompt %d: the JSON is cut off after %d tokens; raise --max-tokens", i+1, len(out.Tokens))
		}
	}
	return nil
}

func (c *generateCmd) params() (host.Params, error) {
	params := c.Sampling.params()
	if c.JSONSchema == "" {
		return params, nil
	}
	text, err := textfile.Read(c.JSONSchema)
	if err != nil {
		return params, fmt.Errorf("--json-schema: %w", err)
	}
	params.Constraint = &host.Constraint{}
	err = json.Unmarshal([]byte(text), &params.Constraint.JSONSchema)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + strings.Count(text[:max(syntax.Offset-1, 0)], "\n")
		err = fmt.Errorf("--json-schema: %s:%d: not JSON: %w", c.JSONSchema, line, err)
	}
	// OpenAI's tools save a schema within its name. Read as a schema, that would allow anything.
	if inner := gjson.Get(text, "schema"); inner.IsObject() && gjson.Get(text, "name").Exists() {
		params.Constraint.JSONSchema = json.RawMessage(inner.Raw)
	}
	return params, err
}

// images reads the files that --image names. A URL is the engine's to allow and to read.
func (c *generateCmd) images() (parts []host.ContentPart, err error) {
	for _, name := range c.Image {
		image := &host.Image{}
		if regexp.MustCompile(`(?i)^(data:|(https?|file)://)`).MatchString(name) {
			image.URL = name
		} else if image.Data, err = readImage(name); err != nil {
			return nil, fmt.Errorf("--image: %w", err)
		}
		parts = append(parts, host.ContentPart{Image: image})
	}
	return parts, nil
}

// readImage reads just enough of a huge file for the engine to refuse it.
func readImage(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	return io.ReadAll(io.LimitReader(file, host.MaxImageBytes+1))
}

func (c *generateCmd) requests(ctx context.Context, engine *host.Engine, prompts []string, images []host.ContentPart, params host.Params) ([]host.Request, error) {
	requests := make([]host.Request, len(prompts))
	for i, text := range prompts {
		r := host.Request{Prompt: host.Text(text), Params: params}
		if c.Chat || c.System != "" || len(images) > 0 {
			parts := append(slices.Clip(images), host.ContentPart{Text: text})
			r.Prompt = host.Chat{Messages: append(opening(c.System), host.Message{Role: "user", Parts: parts})}
		}
		if r.Params.MaxTokens == 0 {
			tokens, err := engine.TokenizeContext(ctx, r.Prompt)
			if err != nil {
				return nil, fmt.Errorf("prompt %d: %w", i+1, err)
			}
			room := engine.Info().Config.MaxModelLen - len(tokens)
			r.Params.MaxTokens = max(1, min(max(defaultMaxTokens, r.Params.MinTokens), room))
		}
		requests[i] = r
	}
	return requests, nil
}

// opening returns the messages that a conversation starts with.
func opening(system string) []host.Message {
	if system == "" {
		return nil
	}
	return []host.Message{{Role: "system", Content: system}}
}

// drain passes every piece of a stream to handle.
func drain(stream *host.Stream, handle func(host.Output) error) error {
	for {
		piece, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = handle(piece)
		}
		if err != nil {
			return err
		}
	}
}
