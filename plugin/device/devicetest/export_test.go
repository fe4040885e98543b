package devicetest

import "fmt"

// CheckOne runs only the check of that name.
func CheckOne(target Target, name string) (Result, error) {
	for _, c := range checksFor(target.Device) {
		if c.name == name {
			return c.run(target), nil
		}
	}
	return Result{}, fmt.Errorf("no check is named %q", name)
}
