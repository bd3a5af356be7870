package auth

import (
	"context"

	"github.com/flotilla-kv/flotilla/wire"
)

// ToIngest needs write permission for each key.
func ToIngest(puts wire.Puts) Need {
	return func(_ context.Context, c caller) error {
		if err := c.alarmed(true); err != nil || c.write(puts.Span()) == nil {
			return err
		}
		for key := range puts.All {
			if err := c.write(key, nil); err != nil {
				return err
			}
		}
		return nil
	}
}
