package batch

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"
)

// output is where the answers go. If it is a regular file, it is locked, and
// watched for what other programs do to it.
type output struct {
	file *os.File
	// The other fields are set only for a regular file.
	lock   *flock.Flock
	reader *os.File // outlives the file's name
	path   string   // absolute, as the working directory may change
	opened fs.FileInfo
	// size is what the file's size should be, and its first kept bytes are whole answers.
	size, kept int64
}

func (o *output) open(path string) (err error) {
	if o.file, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666); err != nil {
		return fmt.Errorf("cannot write the output: %w", err)
	}
	if info, err := o.file.Stat(); err != nil || !info.Mode().IsRegular() {
		return err
	}
	o.lock = flock.New(path, flock.SetFlag(os.O_RDWR))
	// Some network file systems have no locks; a job must still run there.
	if locked, err := o.lock.TryLock(); err == nil && !locked {
		return fmt.Errorf("another run is writing to %s", path)
	}
	if o.reader, err = os.Open(path); err != nil {
		return fmt.Errorf("cannot read the output: %w", err)
	}
	if o.opened, err = o.file.Stat(); err != nil {
		return err
	}
	o.size = o.opened.Size()
	o.path, err = filepath.Abs(path)
	return err
}

func (o *output) isRegular() bool { return o.lock != nil }

// trim drops whatever follows the kept answers.
func (o *output) trim() error {
	if err := o.check(); err != nil || !o.isRegular() {
		return err
	}
	o.size = o.kept
	return o.file.Truncate(o.kept)
}

// append adds an answer, unless the file no longer ends with the one before it.
func (o *output) append(answer []byte) error {
	if err := o.checkSize(); err != nil {
		return err
	}
	if _, err := o.file.Write(answer); err != nil {
		return err
	}
	o.size += int64(len(answer))
	o.kept = o.size
	return nil
}

// check returns an error unless the output's path still leads to the answers.
// If the file has lost its name, check saves them under another.
func (o *output) check() error {
	if err := o.checkSize(); err != nil || !o.isRegular() {
		return err
	}
	var fate string
	switch now, err := os.Stat(o.path); {
	case errors.Is(err, fs.ErrNotExist):
		fate = "deleted or moved"
	case err != nil:
		return fmt.Errorf("cannot find the output any more: %w", err)
	case !os.SameFile(now, o.opened):
		fate = "replaced"
	default:
		return nil
	}
	lost := fmt.Sprintf("the output %s was %s during the run", o.file.Name(), fate)
	if o.kept == 0 {
		return errors.New(lost)
	}
	saved, err := o.saveCopy()
	if err != nil {
		return fmt.Errorf("%s, and its answers could not be saved: %w", lost, err)
	}
	return fmt.Errorf("%s; its answers are saved in %s, so move that file into its place", lost, saved)
}

func (o *output) checkSize() error {
	if !o.isRegular() {
		return nil
	}
	now, err := o.file.Stat()
	if err == nil && now.Size() != o.size {
		return fmt.Errorf("the output %s was truncated or written to during the run: it has %d bytes, not %d", o.file.Name(), now.Size(), o.size)
	}
	return err
}

// saveCopy writes the answers to a new file, and returns its path.
func (o *output) saveCopy() (string, error) {
	pattern := filepath.Base(o.path) + ".saved-*"
	file, err := os.CreateTemp(filepath.Dir(o.path), pattern)
	if err != nil {
		// The output's folder may have gone with it.
		if file, err = os.CreateTemp("", pattern); err != nil {
			return "", err
		}
	}
	_, err = io.Copy(file, io.NewSectionReader(o.reader, 0, o.kept))
	return file.Name(), cmp.Or(err, file.Sync(), file.Close())
}

func (o *output) sync() error {
	if !o.isRegular() {
		return nil
	}
	return o.file.Sync()
}

func (o *output) close() (err error) {
	if o.file != nil {
		err = o.file.Close()
	}
	if o.reader != nil {
		err = cmp.Or(err, o.reader.Close())
	}
	if o.lock != nil {
		err = cmp.Or(err, o.lock.Close())
	}
	return err
}
