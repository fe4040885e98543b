// Package lineedit reads messages from the process's terminal, with editing and
// history. It adds to liner what a chat needs: a pasted text is one message.
package lineedit

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/peterh/liner"
)

// ErrInterrupted is returned when Ctrl-C discards a line.
var ErrInterrupted = liner.ErrPromptAborted

const (
	// While bracketed paste is on, the terminal puts marks round a pasted text.
	pasteOn, pasteOff    = "\x1b[?2004h", "\x1b[?2004l"
	escape               = '\x1b'
	pasteStart, pasteEnd = "[200~", "[201~" // each after an escape

	// These stand for pasted newlines and tabs during editing. The invisible
	// variation selector tells them from arrows in the user's own text.
	newlineMark, tabMark = "↵\ufe0e", "⇥\ufe0e"
)

// Editor owns standard input from Open until the process ends.
type Editor struct {
	liner *liner.State
	keys  *os.File
}

// Open takes over the terminal, which must be standard input and output.
func Open() (*Editor, error) {
	keys, filtered, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	// liner reads whatever os.Stdin is at this call, and has no other way to be given its input.
	terminal := os.Stdin
	os.Stdin = keys
	e := &Editor{liner: liner.NewLiner(), keys: keys}
	os.Stdin = terminal
	e.liner.SetMultiLineMode(true)
	e.liner.SetCtrlCAborts(true)
	go func() {
		_ = filterPastes(filtered, terminal) // Whatever the cause, the editor sees the end of its input.
		_ = filtered.Close()
	}()
	return e, nil
}

// Read returns the next message, [ErrInterrupted] or [io.EOF].
func (e *Editor) Read(prompt string) (string, error) {
	if liner.TerminalSupported() {
		fmt.Print(pasteOn)
		defer fmt.Print(pasteOff)
	}
	line, err := e.liner.Prompt(prompt)
	if errors.Is(err, io.EOF) {
		fmt.Println() // The shell's prompt gets a line of its own.
	}
	if strings.TrimSpace(line) != "" {
		e.liner.AppendHistory(line)
	}
	return strings.NewReplacer(newlineMark, "\n", tabMark, "\t").Replace(line), err
}

// Close gives the terminal its settings back.
func (e *Editor) Close() error { return cmp.Or(e.liner.Close(), e.keys.Close()) }

// filterPastes copies keys, but rewrites pasted text so that none of it acts as a key.
func filterPastes(to io.Writer, from io.Reader) error {
	in, out := bufio.NewReader(from), bufio.NewWriter(to)
	var pasting bool
	var previous byte
	for {
		b, err := in.ReadByte()
		if err != nil {
			return err
		}
		// Flush reports the errors of these writes.
		switch {
		case b == escape && !pasting && in.Buffered() > 0 && skip(in, pasteStart), b == escape && pasting && skip(in, pasteEnd):
			pasting = !pasting
		case !pasting, b >= ' ' && b != '\x7f':
			_ = out.WriteByte(b)
		case b == '\r', b == '\n' && previous != '\r':
			_, _ = out.WriteString(newlineMark)
		case b == '\t':
			_, _ = out.WriteString(tabMark)
		}
		if previous = b; in.Buffered() == 0 {
			if err := out.Flush(); err != nil {
				return err
			}
		}
	}
}

// skip consumes text if it comes next. It waits for no byte beyond the first that differs.
func skip(in *bufio.Reader, text string) bool {
	for n := 1; n <= len(text); n++ {
		if next, _ := in.Peek(n); string(next) != text[:n] {
			return false
		}
	}
	_, err := in.Discard(len(text))
	return err == nil
}
