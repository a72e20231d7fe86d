mod assignment;
mod cursor;
