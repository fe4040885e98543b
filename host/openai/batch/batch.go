// Package batch answers a file of requests in OpenAI's batch format, by calling
// the API's handler within the process.
//
// The output has a line for each line of the input that is not blank, in the
// same order. It is written as answers arrive, and is all that a later run
// needs to go on from where this one stopped.
package batch

import (
	"cmp"
	"errors"
	"fmt"
	"os"
)

// Config names a job's files.
type Config struct {
	// Input is a regular file of JSON lines, in UTF-8 or, with a byte order
	// mark, UTF-16. Output may also be a pipe or a device.
	Input, Output string
	// Resume keeps the answers that Output holds, and Overwrite discards them.
	// Without either, an output that is not empty is an error.
	Resume, Overwrite bool
}

// Counts says how far a job is, over all its runs.
type Counts struct {
	// Total counts the input's requests, Done those with a line in the output,
	// and Failed those of them whose line holds an error.
	Total, Done, Failed int
}

// Job is an input and its output. One goroutine at a time may use it.
type Job struct {
	in  *os.File
	out output
	// lines stands at the first request without an answer.
	lines *lineReader
	// origins lists the distinct origins of the answers that are kept.
	origins []origin
	counts  Counts
}

// Open checks the files, so that a mistake shows before a model is loaded. It
// creates the output if need be, but only [Job.Run] changes it.
func Open(cfg Config) (*Job, error) {
	if cfg.Resume && cfg.Overwrite {
		return nil, errors.New("--resume and --overwrite exclude each other")
	}
	j := &Job{}
	if err := j.open(cfg); err != nil {
		_ = j.Close() // Nothing was written.
		return nil, err
	}
	return j, nil
}

func (j *Job) open(cfg Config) error {
	in, err := os.Stat(cfg.Input)
	if err != nil {
		return fmt.Errorf("cannot read the input: %w", err)
	}
	if !in.Mode().IsRegular() {
		return fmt.Errorf("the input %s must be a regular file, as it is read more than once", cfg.Input)
	}
	if out, err := os.Stat(cfg.Output); err == nil && os.SameFile(in, out) {
		return fmt.Errorf("the output %s is the input file; choose another", cfg.Output)
	}
	if j.in, err = os.Open(cfg.Input); err == nil {
		j.lines = newLineReader(j.in)
		j.counts.Total, err = countRequests(j.in)
	}
	if err != nil {
		return fmt.Errorf("cannot read the input: %w", err)
	}
	return j.openOutput(cfg)
}

func (j *Job) openOutput(cfg Config) error {
	switch err := j.out.open(cfg.Output); {
	case err != nil:
		return err
	case cfg.Resume && !j.out.isRegular():
		return fmt.Errorf("--resume needs a regular file as the output, which %s is not", cfg.Output)
	case cfg.Resume:
		return j.skipAnswered(cfg)
	case j.out.size > 0 && !cfg.Overwrite:
		return fmt.Errorf("the output %s is not empty; add --resume to go on with it, or --overwrite to replace it", cfg.Output)
	}
	return nil
}

// Counts returns the present figures.
func (j *Job) Counts() Counts { return j.counts }

// Close releases the files.
func (j *Job) Close() (err error) {
	if j.in != nil {
		err = j.in.Close()
	}
	return cmp.Or(j.out.close(), err)
}
