package batch

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"github.com/belay-engine/belay/internal/textfile"
)

// maxLineBytes leaves room for the envelope around the API's largest body.
const maxLineBytes = 17 << 20

// line is a line of the input that is not blank.
type line struct {
	// number counts as an editor does, blank lines included.
	number int
	// text is cut off after maxLineBytes if tooLong is set.
	text    []byte
	tooLong bool
	// digest depends on the text and on its place among the requests, and on
	// nothing else. It is in the output line's id, which ties the two files.
	digest string
}

func (l line) id() string { return idPrefix + l.digest }

var errCarriageReturns = errors.New("lines end in a carriage return (CR) alone; save the file with LF or CRLF line ends")

// endsEarly reports whether a carriage return divides a whole request from more text.
// Within a request, one is only white space.
func (l line) endsEarly() bool {
	first, _, found := bytes.Cut(l.text, []byte("\r"))
	return found && isObject(first)
}

func isObject(text []byte) bool { return bytes.HasPrefix(text, []byte("{")) && json.Valid(text) }

// lineReader reads an input from its start, whatever other readers do.
type lineReader struct {
	text            *bufio.Reader
	lines, requests int
	unreadLine      *line
}

func newLineReader(file *os.File) *lineReader {
	return &lineReader{text: bufio.NewReader(textfile.NewReader(io.NewSectionReader(file, 0, math.MaxInt64)))}
}

// next returns io.EOF after the last line.
func (r *lineReader) next() (line, error) {
	if l := r.unreadLine; l != nil {
		r.unreadLine = nil
		return *l, nil
	}
	for {
		l, err := r.read()
		if err != nil {
			return line{}, err
		}
		// Files that were joined have a byte order mark where each began.
		if l.text = bytes.TrimSpace(bytes.TrimPrefix(l.text, []byte("\ufeff"))); len(l.text) > 0 || l.tooLong {
			r.requests++
			hash := sha256.New()
			_, _ = fmt.Fprintln(hash, r.requests) // A hash never fails.
			hash.Write(l.text)
			l.digest = fmt.Sprintf("%x", hash.Sum(nil)[:16])
			return l, nil
		}
	}
}

// unread makes l the next line again.
func (r *lineReader) unread(l line) { r.unreadLine = &l }

func (r *lineReader) read() (line, error) {
	r.lines++
	l := line{number: r.lines}
	for {
		piece, err := r.text.ReadSlice('\n')
		if room := maxLineBytes - len(l.text); len(piece) > room {
			piece, l.tooLong = piece[:room], true
		}
		l.text = append(l.text, piece...)
		switch {
		case errors.Is(err, bufio.ErrBufferFull):
		case errors.Is(err, io.EOF) && len(l.text) > 0:
			return l, nil
		default:
			return l, err
		}
	}
}

// countRequests refuses a file in which no line is a JSON object: that is the
// wrong kind of file, not one with bad lines.
func countRequests(file *os.File) (int, error) {
	r, anyObject, anyEarlyEnd := newLineReader(file), false, false
	for {
		l, err := r.next()
		switch {
		case err == nil:
			anyObject, anyEarlyEnd = anyObject || isObject(l.text), anyEarlyEnd || l.endsEarly()
		case !errors.Is(err, io.EOF):
			return 0, err
		case anyObject:
			return r.requests, nil
		case anyEarlyEnd:
			return 0, fmt.Errorf("%s: %w", file.Name(), errCarriageReturns)
		default:
			return 0, fmt.Errorf("%s holds no requests; it must have a whole JSON object on each line", file.Name())
		}
	}
}
