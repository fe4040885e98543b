package batch

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// skipAnswered moves past the requests that have a whole line in the output,
// and makes sure that each is the answer to that very request.
func (j *Job) skipAnswered(cfg Config) error {
	for output := bufio.NewReader(j.out.reader); ; {
		text, err := output.ReadBytes('\n')
		torn := errors.Is(err, io.EOF)
		if err != nil && !torn {
			return err
		}
		// After a power cut, a file can end in zeros where data was not yet stored.
		if text = bytes.TrimRight(text, "\x00"); len(text) == 0 {
			return nil
		}
		request, err := j.lines.next()
		if errors.Is(err, io.EOF) {
			return fmt.Errorf("cannot resume: %s has more lines than the %d requests of %s; choose another output", cfg.Output, j.counts.Total, cfg.Input)
		} else if err != nil {
			return err
		}

		var answer result
		switch opening := []byte(`{"id":"` + request.id() + `"`); {
		case torn && (bytes.HasPrefix(text, opening) || bytes.HasPrefix(opening, text)):
			j.lines.unread(request)
			return nil
		case torn || json.Unmarshal(text, &answer) != nil || answer.ID != request.id():
			return fmt.Errorf("cannot resume: line %d of %s is not the answer to line %d of %s; restore the input, or choose another output",
				j.counts.Done+1, cfg.Output, request.number, cfg.Input)
		}
		j.out.kept += int64(len(text))
		j.noteOrigin(answer)
		j.counts.add(answer.failed())
	}
}

func (c *Counts) add(failed bool) {
	c.Done++
	if failed {
		c.Failed++
	}
}
