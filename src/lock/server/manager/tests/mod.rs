mod limits;
mod races;
mod transcript;
