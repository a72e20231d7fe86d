mod assignment;
mod cursor;
mod keys;
