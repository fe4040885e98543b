package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"strings"

	"golang.org/x/term"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/progress"
)

type chatCmd struct {
	Model  string `arg:"" optional:"" default:"${default_model}" help:"A checkpoint's folder or hub name (default: ${default_model})."`
	System string `placeholder:"TEXT" help:"System message."`

	Sampling samplingFlags `embed:"" group:"Sampling:"`
	Engine   engineFlags   `embed:"" group:"Engine:"`
	Log      logFlags      `embed:""`
}

func (c *chatCmd) Run(con console) (err error) {
	cfg, err := c.Engine.config(c.Model, c.Log.logger(con.err), con)
	if err != nil {
		return err
	}
	ctx, stop := untilSignal()
	engine, err := host.New(ctx, cfg)
	stop()
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, engine.Close()) }()
	// A model that cannot chat should say so before anybody types.
	if _, err := engine.Tokenize(host.Chat{Messages: append(opening(c.System), host.Message{Role: "user"})}); err != nil {
		return err
	}
	return c.converse(engine, con)
}

func (c *chatCmd) converse(engine *host.Engine, con console) error {
	interactive := progress.IsTerminal(con.in) && progress.IsTerminal(con.out)
	readLine := plainLines(con.in)
	if interactive {
		readLine = editedLines(con.in.(*os.File), con.out)
		con.note("Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D or /exit leaves.")
	}
	history := opening(c.System)
	for {
		line, err := readLine()
		switch line = strings.TrimSpace(line); {
		case errors.Is(err, io.EOF), line == "/exit":
			return nil
		case err != nil:
			return err
		case line == "/reset":
			history = opening(c.System)
		case line != "":
			asked := append(history, host.Message{Role: "user", Content: line})
			answer, err := c.answer(engine, asked, con)
			switch {
			case interactive && errors.Is(err, host.ErrContextLength) && len(history) > len(opening(c.System)):
				con.note("With that message the conversation outgrows the context of %d tokens. Start afresh with /reset.", engine.Info().Config.MaxModelLen)
			case interactive && errors.Is(err, host.ErrContextLength):
				con.note("%v.", err)
			case err == nil, interactive && errors.Is(err, context.Canceled):
				history = append(asked, host.Message{Role: "assistant", Content: answer})
			default:
				return err
			}
		}
	}
}

// answer streams the assistant's turn, and returns as much of it as was shown.
func (c *chatCmd) answer(engine *host.Engine, messages []host.Message, con console) (string, error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	stream, err := engine.Stream(ctx, host.Request{Prompt: host.Chat{Messages: messages}, Params: c.Sampling.params()})
	if err != nil {
		return "", err
	}
	defer stream.Close()
	var whole host.Output
	err = drain(stream, func(piece host.Output) error {
		whole.Append(piece)
		_, err := io.WriteString(con.out, piece.Text)
		return cmp.Or(err, piece.Err)
	})
	_, endErr := io.WriteString(con.out, "\n\n")
	if whole.FinishReason == host.FinishLength {
		why := "raise --max-tokens"
		if len(whole.PromptTokens)+len(whole.Tokens) == engine.Info().Config.MaxModelLen {
			why = "the context is full, so start afresh with /reset"
		}
		con.note("The answer was cut off after %d tokens: %s.", len(whole.Tokens), why)
	}
	return whole.Text, cmp.Or(err, endErr)
}

func plainLines(in io.Reader) func() (string, error) {
	reader := bufio.NewReader(in)
	return func() (string, error) {
		line, err := reader.ReadString('\n')
		if line != "" {
			return line, nil
		}
		return "", err
	}
}

// editedLines reads from a terminal, with editing and history. The lines of a
// pasted text make one message.
func editedLines(in *os.File, out io.Writer) func() (string, error) {
	fd := int(in.Fd())
	editor := term.NewTerminal(struct {
		io.Reader
		io.Writer
	}{in, out}, "> ")
	return func() (message string, err error) {
		cooked, err := term.MakeRaw(fd)
		if err != nil {
			return "", err
		}
		defer func() { err = cmp.Or(err, term.Restore(fd, cooked)) }()
		if width, height, err := term.GetSize(fd); err == nil && width > 0 {
			_ = editor.SetSize(width, height) // A failure only affects wrapping.
		}
		editor.SetBracketedPasteMode(true)
		defer editor.SetBracketedPasteMode(false)
		for {
			line, err := editor.ReadLine()
			if errors.Is(err, io.EOF) {
				_, _ = io.WriteString(out, "\r\n") // The shell's prompt gets a line of its own.
			}
			if message += line; !errors.Is(err, term.ErrPasteIndicator) {
				return message, err
			}
			message += "\n"
		}
	}
}
