package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"regexp"
	"strings"

	"github.com/belay-engine/belay/cmd/belay/internal/lineedit"
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/progress"
)

type chatCmd struct {
	Model  string `arg:"" optional:"" default:"${default_model}" help:"A checkpoint's folder, GGUF file or hub name (default: ${default_model})."`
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
	engine, err := c.Sampling.startEngine(ctx, cfg)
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

const chatHelp = `/clear   Forget the conversation (or /reset)
/bye     Leave (or /exit, or Ctrl-D)
/help    Show this
Ctrl-C stops an answer or discards a line, and keeps the conversation.
Up and Down recall earlier messages, and Ctrl-R searches them. A pasted text is one message.`

// commandPattern matches what is more likely a mistyped command than a message.
var commandPattern = regexp.MustCompile(`^/[a-zA-Z]*$`)

func (c *chatCmd) converse(engine *host.Engine, con console) (err error) {
	interactive := progress.IsTerminal(con.in) && progress.IsTerminal(con.out)
	readLine := plainLines(con.in)
	if interactive {
		// A Ctrl-C between an answer and the next prompt must not end the program.
		signal.Notify(make(chan os.Signal, 1), os.Interrupt)
		editor, openErr := lineedit.Open()
		if openErr != nil {
			return openErr
		}
		defer func() { err = cmp.Or(err, editor.Close()) }()
		readLine = func() (string, error) { return editor.Read("> ") }
		con.note("Send a message, or /help for the commands.")
	}
	history := opening(c.System)
	for {
		line, err := readLine()
		switch line = strings.TrimSpace(line); {
		case errors.Is(err, io.EOF), line == "/bye", line == "/exit":
			return nil
		case errors.Is(err, lineedit.ErrInterrupted):
			con.note("Ctrl-D or /bye leaves.")
		case err != nil:
			return err
		case line == "/help", line == "/?":
			con.note(chatHelp)
		case line == "/clear", line == "/reset":
			history = opening(c.System)
			con.note("The conversation is cleared.")
		case interactive && commandPattern.MatchString(line):
			con.note("There is no command %s; /help lists them.", line)
		case line != "":
			asked := append(history, host.Message{Role: "user", Content: line})
			answer, err := c.answer(engine, asked, con)
			switch {
			case interactive && errors.Is(err, host.ErrContextLength) && len(history) > len(opening(c.System)):
				con.note("With that message the conversation outgrows the context of %d tokens. Start afresh with /clear.", engine.Info().Config.MaxModelLen)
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
	rate := startMeter(engine.Info())
	stream, err := engine.Stream(ctx, host.Request{Prompt: host.Chat{Messages: messages}, Params: c.Sampling.params()})
	if err != nil {
		return "", err
	}
	defer stream.Close()
	var whole host.Output
	err = drain(stream, func(piece host.Output) error {
		whole.Append(piece)
		rate.add(piece)
		_, err := io.WriteString(con.out, piece.Text)
		return cmp.Or(err, piece.Err)
	})
	_, endErr := io.WriteString(con.out, "\n\n")
	if whole.FinishReason == host.FinishLength {
		why := "raise --max-tokens"
		if len(whole.PromptTokens)+len(whole.Tokens) == engine.Info().Config.MaxModelLen {
			why = "the context is full, so start afresh with /clear"
		}
		con.note("The answer was cut off after %d tokens: %s.", len(whole.Tokens), why)
	}
	if len(whole.Tokens) > 0 {
		con.note("(%s)", rate)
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
